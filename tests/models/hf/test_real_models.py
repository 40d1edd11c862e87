"""A few small pretrained models, which are downloaded once."""

import itertools

import pytest
import tiny
import torch

from inrole import Chatbot
from inrole.models import Dialogue
from inrole.models.checkpoint import load_pretrained

DIALOGUE = Dialogue(
    ["I keep bees.", "My sister lives in Oslo.", "I cannot swim."], ["Hi!", "Hello.", "Any pets?", "Bees!"]
)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_set_scores_are_invariant_to_persona_order(name):
    model = load_pretrained(name)
    orders = itertools.permutations(range(3))
    batches = [tiny.build_batch(model, [DIALOGUE], lambda _, order=order: order) for order in orders]
    scores = torch.stack([model.log_probs(batch) for batch in batches])
    assert (scores.amax(0) - scores.amin(0)).max() < 1e-4


def test_reply_with_real_chat_template_matches_hf_generate():
    model = load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", persona_order="given")
    prompt = torch.tensor([tiny.build_reference_prompt(model, DIALOGUE, 3)])
    output = model.network.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8, eos_token_id=2)
    expected = model.tokenizer.decode(output[0, prompt.shape[1] :], skip_special_tokens=True).strip()
    assert Chatbot(model).reply(DIALOGUE.turns[:3], DIALOGUE.persona, max_new_tokens=8) == expected != ""


def test_t5_log_probs_match_hf_loss():
    model = load_pretrained("google-t5/t5-small")
    batch = tiny.build_batch(model, [Dialogue(DIALOGUE.persona, DIALOGUE.turns[:2])])
    labels = model.tokenizer("Hello.", return_tensors="pt").input_ids
    torch.testing.assert_close(
        -model.log_probs(batch).mean(), model.network(batch.inputs.input_ids, labels=labels).loss
    )
