"""Sentences that ground a turn, in the layout, ORIG, the audit and `Chatbot`."""

import itertools
from dataclasses import replace

import pytest
import tiny
import torch

from inrole import Chatbot
from inrole.datamodules import PersonaDataModule
from inrole.evaluation.audit import AuditSettings, audit_model
from inrole.models import Decoding, Dialogue

FACTS = ["the tea", "red rain", "a old dog"]
DIALOGUE = Dialogue(
    ["i sing", "no cat"], ["what ?", "yes", "do you ?", "no", "tea ?", "i run"], knowledge=[FACTS, [], FACTS]
)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bart", "bloom"])
def test_a_reply_gets_its_own_knowledge_after_the_persona(load, kind):
    model = load(kind, persona_order="given")
    batch = tiny.build_batch(model, [DIALOGUE])
    expected = []
    for turn in (1, 5, 3):  # replies with the same knowledge share rows
        persona = DIALOGUE.persona + [f"knowledge: {text}" for text in DIALOGUE.get_knowledge(turn)]
        log_probs, targets = tiny.compute_reference_log_probs(model, Dialogue(persona, DIALOGUE.turns), turn)
        expected.append(log_probs.gather(1, targets[:, None])[:, 0])
    torch.testing.assert_close(model.log_probs(batch), torch.cat(expected), atol=1e-4, rtol=1e-5)


def test_a_set_is_invariant_to_the_order_of_the_knowledge(load):
    model = load()
    dialogue = replace(DIALOGUE, knowledge=[FACTS] * 3)
    orders = [(0, 1, *order) for order in itertools.permutations((2, 3, 4))]
    scores = torch.stack([model.log_probs(tiny.build_batch(model, [dialogue], lambda _, o=o: o)) for o in orders])
    assert (scores.amax(0) - scores.amin(0)).max() < 1e-4
    assert (scores[0] - model.log_probs(tiny.build_batch(model, [replace(dialogue, knowledge=[])]))).abs().max() > 0.1


def test_orig_permutes_each_set_within_itself(load):
    model = load(persona_order="given")
    data = PersonaDataModule([replace(DIALOGUE, knowledge=[FACTS] * 3)], val_fraction=0, test_fraction=0)
    loader = data.loader("train", model.layout, model.tokenizer, second_order=True)
    prompts = set()
    for _ in range(100):
        [batch] = loader
        prompts.add(tuple(model.decode_tokens((batch.permuted_batch or batch).inputs.input_ids[0]).split("\n")[:5]))
    assert len(prompts) == 2 * 6 and all(set(prompt[:2]) == set(DIALOGUE.persona) for prompt in prompts)


@pytest.mark.parametrize(("permute", "reply_count"), [("all", 2 * 12 + 2), ("persona", 3 * 2), ("knowledge", 2 * 6)])
def test_the_audit_permutes_the_selected_sets(load, permute, reply_count):
    data = PersonaDataModule(test_source=[DIALOGUE])
    settings = AuditSettings(permute=permute)
    given, as_set = (audit_model(load(persona_order=order), data, settings, Decoding(3)) for order in ("given", "set"))
    assert given["replies_written"] == reply_count and given["sampled_share"] == 0
    assert given["sensitivity"]["token_kl"] > 1e-3 > 1e-6 > as_set["sensitivity"]["token_kl"]


def test_chatbot_grounds_a_reply_as_training_does(load):
    model = load("llama")
    bot = Chatbot(model)
    batch = tiny.build_batch(model, [DIALOGUE])
    expected = float(batch.sum_per_reply(model.log_probs(batch))[1])
    prompt = (DIALOGUE.turns[:5], DIALOGUE.persona)
    assert bot.log_prob("i run", *prompt, knowledge=FACTS) == pytest.approx(expected, rel=1e-4)
    information = expected - bot.log_prob("i run", [""])
    assert bot.score_replies(["i run"], *prompt, knowledge=FACTS) == pytest.approx([information], abs=1e-3)
    replies = [bot.reply(["what ?"], knowledge=facts, max_new_tokens=5) for facts in (FACTS, [])]
    assert replies[0] != replies[1]
    assert bot.generate_replies([["what ?"]] * 2, knowledge=[FACTS, []], max_new_tokens=5) == [
        [text] for text in replies
    ]
    chat = bot.chat(max_new_tokens=5)
    assert "".join(chat.say("what ?", FACTS)) == "".join(chat.retry()) == replies[0]


def test_a_late_reply_with_knowledge_has_its_latest_context(load):
    model = load(persona_order="given", max_positions=64)
    turns = [str(index) for index in range(400)]
    rows = model.layout.build_rows(model.tokenizer, [Dialogue([], turns, knowledge=[[turn] for turn in turns[1::2]])])
    assert len(rows) == 200 and all(row.size <= 64 for row in rows)
    assert model.decode_tokens(rows[-1].branches[0].ids).endswith("397398399")
