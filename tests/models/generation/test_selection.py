import random
import statistics
from collections import Counter

import pytest
import tiny
import torch

from inrole import Chatbot
from inrole.callbacks import GenerationMetrics
from inrole.datamodules import HistoryDataModule
from inrole.export import export
from inrole.lightning_modules import ResponseGenerator
from inrole.losses import Ranking, ReplyNLL
from inrole.models import Decoding, EncoderSettings
from inrole.models.generation.prompts import build_prompt_batch
from inrole.models.generation.selection import compute_consensus

HISTORY = [f"the old dog {word} !" for word in tiny.WORDS[:8]]
SAMPLING = {"top_k": 30, "seed": 1, "max_new_tokens": 40}


def prefer_short_replies(input_ids, scores):
    scores[:, :261] -= 100  # the special tokens and the bytes
    scores[:, 2] = scores.amax(1).where(scores[:, 2].isfinite(), -torch.inf)
    return scores


def create_module(backbone):
    encoder = EncoderSettings(habits=64, history=4)
    losses = {"nll": ReplyNLL(), "ranking": Ranking(same_speaker=1)}
    return ResponseGenerator(backbone(), encoder=encoder, retrieve=2, cache_replies=50, losses=losses, dropout=0.0)


def compute_head_scores(bot, texts, persona=None, history=HISTORY):
    [prompt] = bot.create_prompts([["what ?"]], [persona], [history])
    batches = [build_prompt_batch(bot.model, prompt, text) for text in texts]
    return [float(bot.model.ranking_head(bot.model(batch), batch.labels)[0].detach()) for batch in batches]


@pytest.mark.parametrize("has_speaker", [False, True])
def test_score_replies_adds_the_mutual_information_to_the_head(backbone, has_speaker):
    model = create_module(backbone).model
    model.speaker.retrieve = 0
    if not has_speaker:
        model = ResponseGenerator(backbone(), losses={"ranking": Ranking()}).model
    bot = Chatbot(model)
    history = HISTORY if has_speaker else None
    texts = ["yes", "the old dog", "yes"]
    scores = bot.score_replies(texts, ["what ?"], ["i sing"], history)
    model.ngram_cache = None
    expected = []
    for text, head_score in zip(texts, compute_head_scores(bot, texts, ["i sing"], history), strict=True):
        information = bot.log_prob(text, ["what ?"], ["i sing"], history) - bot.log_prob(text, [""], [], history)
        expected.append(head_score + 0.3 * information)
    assert scores == pytest.approx(expected, abs=1e-3)


def test_selection_without_a_history_does_not_depend_on_the_batch(backbone):
    bot = Chatbot(ResponseGenerator(backbone(), encoder=EncoderSettings(habits=64)).model)
    options = SAMPLING | {"best_of": 6, "num_return_sequences": 6}
    [alone] = bot.generate_replies([["what ?"]], histories=[[]], **options)
    assert bot.generate_replies([["what ?"], ["no"]], histories=[[], HISTORY], **options)[0] == alone


def compute_reference_consensus(texts):
    word_counts = [Counter(word for word in text.lower().split() if word not in ("a", "the", "!")) for text in texts]
    return [
        statistics.mean(
            2 * (counts & other).total() / max(1, counts.total() + other.total())
            for other in word_counts
            if other is not counts
        )
        for counts in word_counts
    ]


@pytest.mark.parametrize("seed", range(5))
def test_consensus_is_the_mean_f1_with_the_other_candidates_of_a_reply(seed):
    rng = random.Random(seed)
    words = ["I", "i", "like", "the", "tea", "!"]
    candidates = [[" ".join(rng.choices(words, k=rng.randrange(7))) for _ in range(2 + seed)] for _ in range(3)]
    expected = torch.tensor([compute_reference_consensus(texts) for texts in candidates], dtype=torch.float32)
    torch.testing.assert_close(compute_consensus(candidates), expected)


@pytest.mark.parametrize(("consensus_weight", "has_head"), [(1.0, False), (1e4, True)])
def test_best_of_selects_the_candidate_that_agrees_with_the_others(backbone, monkeypatch, consensus_weight, has_head):
    bot = Chatbot(create_module(backbone).model if has_head else ResponseGenerator(backbone()).model)
    texts = ["no", "i like rain", "i like red tea", "red tea"]
    sequences = [bot.model.tokenizer.encode(text) for text in texts]
    monkeypatch.setattr("inrole.models.generation.prefill.HFPrefillOutput.generate_ids", lambda *_: sequences)
    options = {"best_of": 4, "num_return_sequences": 4, "consensus_weight": consensus_weight}
    assert bot.generate_replies([["what ?"]], **options) == [["i like red tea", "red tea", "i like rain", "no"]]


@pytest.mark.parametrize("weights", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 5, 0.5)])
def test_best_of_sorts_the_samples_by_the_weighted_scores(backbone, weights):
    bot = Chatbot(create_module(backbone).model)
    options = SAMPLING | {"logits_processor": [prefer_short_replies], "min_new_tokens": 2}
    [samples] = bot.generate_replies([["what ?"]], histories=[HISTORY], num_return_sequences=6, **options)
    encoder = bot.model.speaker.encoder
    profile = encoder.profile_vectors([HISTORY[:4], HISTORY[4:]]).sum(0)
    scores = {}
    for text, ranking_score in zip(samples, compute_head_scores(bot, samples), strict=True):
        similarity = float(torch.cosine_similarity(encoder.utterance_vectors([text]), profile[None]))
        likelihood = bot.log_prob(text, ["what ?"], history=HISTORY) / (len(bot.model.tokenizer.tokenize(text)) + 1)
        scores[text] = weights[0] * ranking_score + weights[1] * similarity + weights[2] * likelihood
    options |= dict(zip(("ranking_weight", "profile_weight", "likelihood_weight"), weights, strict=True))
    [best] = bot.generate_replies([["what ?"]], histories=[HISTORY], best_of=6, num_return_sequences=3, **options)
    assert best == sorted(samples, key=scores.get, reverse=True)[:3]


def test_copies_and_truncated_replies_are_passed_over(backbone, monkeypatch):
    bot = Chatbot(create_module(backbone).model)
    secret = "i have a red cat and a dog"
    texts = [f"yes\n{secret.upper()}", "", "no " * 40, "the old dog i !", secret, "tea"]
    sequences = [bot.model.tokenizer.encode(text) for text in texts]
    monkeypatch.setattr("inrole.models.generation.prefill.HFPrefillOutput.generate_ids", lambda *_: sequences)
    options = {"best_of": 6, "num_return_sequences": 6, "max_new_tokens": 40}
    [ranked] = bot.generate_replies([["what ?"]], histories=[[secret, *HISTORY]], **options)
    assert {*ranked[:2]} == {"the old dog i !", "tea"}
    assert ranked[2:4] == [texts[2].strip(), ""]


def test_checkpoints_and_exports_keep_the_head_the_cache_and_the_decoding(backbone):
    module = create_module(backbone)
    decoding = Decoding(max_new_tokens=4, best_of=3, top_k=30, profile_weight=2.0)
    metrics = GenerationMetrics(decoding)
    data = HistoryDataModule(tiny.generate_messages(chats=20, people=3), val_fraction=0, test_fraction=0.2)
    trainer = tiny.create_trainer(max_steps=2, callbacks=[metrics])
    trainer.fit(module, data)
    trainer.save_checkpoint("model.ckpt")
    bot = Chatbot(module.model)
    expected = bot.reply(["what ?"], history=HISTORY, best_of=3, top_k=30, profile_weight=2.0, seed=0, max_new_tokens=6)
    expected_scores = bot.score_replies(["yes", "no"], ["what ?"], history=HISTORY)
    export(Chatbot.load("model.ckpt"), "exported", history=HISTORY)
    for loaded, history in ((Chatbot.load("model.ckpt"), HISTORY), (Chatbot.load("exported"), None)):
        assert loaded.reply(["what ?"], history=history, max_new_tokens=6) == expected
        assert loaded.score_replies(["yes", "no"], ["what ?"], history=history) == pytest.approx(expected_scores)
        assert loaded.log_prob("yes", ["a"], history=history) == pytest.approx(
            bot.log_prob("yes", ["a"], history=HISTORY)
        )
    assert bot.reply(["what ?"], history=HISTORY, temperature=0, max_new_tokens=6) != expected

    [scores] = trainer.test(module, data, verbose=False)
    names = ("hits_at_1", "repeat_free", "voice", "voice_real", "voice_copied")
    assert all(0 <= scores[f"test/{name}"] <= 1 for name in names)
    assert scores["test/voice_real"] > 0.9, "each generated speaker has a word and a punctuation of their own"
