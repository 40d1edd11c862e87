import itertools
import random
from dataclasses import replace
from pathlib import Path

import networks
import numpy as np
import pytest
import tiny
import torch
from pycocoevalcap.rouge.rouge import Rouge
from scipy import stats

from inrole import Chatbot
from inrole.cli import main
from inrole.datamodules import PersonaDataModule
from inrole.evaluation import audit, likelihood
from inrole.evaluation.analyses import compare_audits
from inrole.evaluation.audit import AuditSettings, audit_model, sample_orders
from inrole.evaluation.records import write_record
from inrole.metrics import tokenize
from inrole.models import Decoding, Dialogue

SHORT_DECODING = Decoding(max_new_tokens=4)
DIALOGUES = tiny.generate_dialogues(3, turns=(4, 6), sentences=(2, 3))


def run_audit(model, data=DIALOGUES, decoding=SHORT_DECODING, batch_tokens=2048, **settings):
    module = PersonaDataModule(test_source=data, batch_tokens=batch_tokens)
    return audit_model(model, module, AuditSettings(**settings), decoding)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bart", "bloom"])
def test_audit_matches_chatbot_replies_for_every_permutation(load, kind):
    model = load(kind, persona_order="given", context_turns=3)
    chatbot = Chatbot(model)
    replies = []
    for dialogue, turn in tiny.list_replies(DIALOGUES):
        replies.append(
            [
                chatbot.reply(dialogue.turns[:turn], persona, max_new_tokens=4)
                for persona in itertools.permutations(dialogue.persona)
            ]
        )
    # References that some order matches, so that scores differ. No later prompt contains a last turn.
    data = []
    last_indices = np.cumsum([len(dialogue.replies) for dialogue in DIALOGUES]) - 1
    for dialogue, last_index in zip(DIALOGUES, last_indices, strict=True):
        data.append(replace(dialogue, turns=[*dialogue.turns[: dialogue.replies[-1]], replies[last_index][-1] + " a"]))
    result = run_audit(model, data, runs=2000)
    assert [dict(example["replies"]) for example in result["examples"]] == [
        {text: values.count(text) for text in values} for values in replies
    ]
    assert result["sensitivity"]["changed"] == np.mean([len({*values}) > 1 for values in replies]) > 0

    table = [
        [
            Rouge().calc_score([" ".join(tokenize(text)) or "-"], [" ".join(tokenize(dialogue.turns[turn]))])
            for text in values
        ]
        for values, (dialogue, turn) in zip(replies, tiny.list_replies(data), strict=True)
    ]
    score = result["scores"]["rouge_l"]
    for name, reduce in (("best", max), ("worst", min), ("given", lambda values: values[0])):
        assert score[name] == pytest.approx(np.mean([reduce(values) for values in table]))
    assert score["mean"] == pytest.approx(np.mean([np.mean(values) for values in table]), abs=0.01)
    assert score["variance"] == pytest.approx(
        sum(np.var(values) for values in table) / len(table) ** 2, rel=0.2, abs=1e-12
    )


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_token_kl_matches_torch_kl_div(load, kind):
    model = load(kind, persona_order="given")
    dialogue = Dialogue(["a cat", "i like red tea"], ["what ?", "the old dog"])
    with torch.no_grad():
        p, q = (tiny.compute_reference_log_probs(model, dialogue, 1, reverse)[0] for reverse in (False, True))
    divergences = [
        torch.nn.functional.kl_div(a, b, reduction="none", log_target=True).sum(1) for a, b in ((p, q), (q, p))
    ]
    result = run_audit(model, [dialogue])
    assert result["examples"][0]["kl"] == pytest.approx((sum(divergences) / 2).tolist(), rel=1e-3, abs=1e-6)
    assert result["sensitivity"]["top_token_changed"] == (p.argmax(1) != q.argmax(1)).double().mean()


def test_set_model_runs_on_every_order_without_sampling(load, monkeypatch):
    model = load()
    seen_inputs = []
    original_prefill = model.prefill
    monkeypatch.setattr(
        model,
        "prefill",
        lambda batch: seen_inputs.extend(map(tuple, batch.inputs.input_ids.tolist())) or original_prefill(batch),
    )
    result = run_audit(model, decoding=Decoding(4, temperature=1.5))
    assert (
        len({*seen_inputs})
        == sum(len({*itertools.permutations(dialogue.persona)}) for dialogue in DIALOGUES)
        > len(DIALOGUES)
    )
    assert result["sensitivity"]["changed"] == 0 and result["sensitivity"]["token_kl"] < 1e-7
    assert all(
        score["variance"] == 0 and score.get("best") == score.get("worst") for score in result["scores"].values()
    )
    assert run_audit(load(persona_order="sorted"))["sensitivity"]["token_kl"] < 1e-9
    # The control: a `set` that had lost its mask would be caught.
    monkeypatch.setattr(
        type(tiny.build_batch(model, DIALOGUES)),
        "build_attention_mask",
        lambda b: torch.ones(*b.inputs.input_ids.shape, b.inputs.input_ids.shape[1]).tril() > 0,
    )
    assert run_audit(model)["sensitivity"]["token_kl"] > 1e-3


def test_audit_is_invariant_to_batch_size(load, monkeypatch):
    model = load(persona_order="given")
    expected = run_audit(model, max_orders=4)
    monkeypatch.setattr(audit, "REPLY_BATCH_SIZE", 1)
    actual = run_audit(model, batch_tokens=1, max_orders=4)
    assert actual["scores"] == expected["scores"] and 0 < expected["sampled_share"] <= 1
    assert actual["sensitivity"] == pytest.approx(expected["sensitivity"], rel=1e-4)


@pytest.mark.parametrize("batch_tokens", [1, 2048])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bart", "t5", "bloom", "DHAP", "PerCVAE", "BidirectionalMMI"])
def test_generated_replies_are_equal_without_reference_tokens(load, kind, batch_tokens):
    model = networks.build_network_model(kind) if kind in networks.NAMES else load(kind, context_turns=3)
    model.layout = replace(model.layout, persona_order="given")
    scored, prompts_only = (run_audit(model, batch_tokens=batch_tokens, kl_orders=count) for count in (5, 1))
    assert [example["replies"] for example in prompts_only["examples"]] == [
        example["replies"] for example in scored["examples"]
    ]
    assert [len(example["kl"]) for example in prompts_only["examples"]] == [
        len(example["tokens"]) for example in scored["examples"]
    ]


@pytest.mark.parametrize(("sentences", "count"), [(2, 2), (5, 120), (6, 120), (40, 120)])
def test_sampled_orders_are_distinct_and_start_with_identity(sentences, count):
    orders = sample_orders(sentences, 120, random.Random(0))
    assert len({*orders}) == len(orders) == count and all(tuple(sorted(order)) == orders[0] for order in orders)


def test_audits_are_compared_with_intervals(load, capsys):
    model = load(persona_order="given")
    data = []
    for dialogue in tiny.generate_dialogues(
        8, turns=(2, 2), sentences=(3, 3)
    ):  # with references that one order matches
        data.append(
            replace(
                dialogue,
                turns=[dialogue.turns[0], Chatbot(model).reply(dialogue.turns[:1], dialogue.persona, max_new_tokens=4)],
            )
        )
    audits = {
        "given": run_audit(model, data),
        "set": run_audit(load(), data),
        "few": run_audit(model, data, max_orders=2),
    }
    for name, result in audits.items():
        write_record(Path(name, "audit.json"), "audit", result | {"model": name})
    given, as_set = compare_audits(["given", "set"]).estimates.values()
    bleu = audits["given"]["scores"]["sentence_bleu1"]
    expected = {name: audits["given"]["sensitivity"][name] for name in ("changed", "token_kl")}
    expected |= {"bleu1_worst": bleu["worst"], "bleu1_best": bleu["best"], "bleu1_gap": bleu["best"] - bleu["worst"]}
    assert {name: given[name].value for name in expected} == pytest.approx(expected) and expected["bleu1_gap"] > 0
    assert given["token_kl"].interval[0] < expected["token_kl"] < given["token_kl"].interval[1]
    gaps = [example["bleu1_best"] - example["bleu1_worst"] for example in audits["given"]["examples"]]
    assert as_set["changed"].interval == (0, 0)
    assert as_set["bleu1_gap"].p == pytest.approx(stats.ttest_1samp(gaps, 0).pvalue)
    main(["compare", "--audits", "given", "set", "--metrics", "token_kl", "--format", "markdown"])
    assert "|  | token_kl |" in capsys.readouterr().out
    with pytest.raises(ValueError, match="`max_orders` is 120 and 2"):
        compare_audits(["given", "few"])
    with pytest.raises(ValueError, match="no score 'cider'"):
        compare_audits(["given"], ["cider"])


def test_audit_rejects_personas_with_under_two_sentences(load):
    with pytest.raises(ValueError, match="no order to audit"):
        run_audit(load(), tiny.generate_dialogues(3, sentences=(0, 1)))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "bart", "bloom"])
def test_rank_candidates_matches_chatbot_log_prob(load, kind):
    model = load(kind, context_turns=3, max_positions=128)
    rng = random.Random(0)
    data = [
        replace(
            dialogue,
            candidates=[
                [*(tiny.generate_sentence(rng, 9) for _ in range(19)), dialogue.turns[t]] for t in dialogue.replies
            ],
        )
        for dialogue in DIALOGUES
    ]
    data[0].candidates[0] = []
    batches = PersonaDataModule(test_source=data).loader("test", model.layout, model.tokenizer).batches
    chatbot = Chatbot(model)
    expected = {}
    for row in batches.rows:
        dialogue = data[row.dialogue]
        for turn in (reply.turn for reply in row.replies if dialogue.candidates[reply.turn // 2]):
            texts = dialogue.candidates[turn // 2]
            log_probs = [chatbot.log_prob(text, dialogue.turns[:turn], dialogue.persona) for text in texts]
            scores = chatbot.score_replies(texts, dialogue.turns[:turn], dialogue.persona)
            priors = [chatbot.log_prob(text, [""]) for text in texts]
            assert scores == pytest.approx(np.subtract(log_probs, priors), abs=1e-3)
            mean_log_probs = np.array(log_probs) / [len(model.tokenizer.tokenize(text)) + 1 for text in texts]
            hits = [bool(values[-1] == max(values)) for values in (scores, log_probs, mean_log_probs)]
            expected[row.dialogue, turn] = {
                "ranked": 1,
                "scored_hit": hits[0],
                "hit": hits[1],
                "hit_per_token": hits[2],
            }
    assert likelihood.rank_candidates(model, batches, batches.rows, batches.collect_distractors(1)) == expected
