import math
from collections import Counter

import pytest
import tiny
import torch

from inrole import Chatbot
from inrole.datamodules import HistoryDataModule, PersonaDataModule
from inrole.lightning_modules import ResponseGenerator
from inrole.models import Dialogue, initialize_from_data
from inrole.models.speaker import ngram_cache

HISTORY = ["too old", "i like red tea", "i like the rain [PHONE]", "you like red tea !"]
TRAINING = tiny.generate_dialogues(5)


def create_bot(backbone, kind):
    module = ResponseGenerator(backbone(kind), "given", cache_replies=3, dropout=0.0)
    initialize_from_data(module, PersonaDataModule(TRAINING, val_fraction=0, test_fraction=0))
    return Chatbot(module.model)


def compute_reference_log_probs(model, reply):
    """The formula of the module's docstring, one token at a time."""
    stop = model.layout.template.stop

    def encode(texts):
        return [token for text in texts for token in (*model.tokenizer.encode(text, add_special_tokens=False), stop)]

    history = [stop, stop, *encode(text.replace(" [PHONE]", "") for text in HISTORY[1:])]
    training_counts = Counter(encode(dialogue.turns[turn] for dialogue, turn in tiny.list_replies(TRAINING)))
    log_probs, targets = tiny.compute_reference_log_probs(model, Dialogue([], ["what ?", reply]), 1)
    log_probs = log_probs.detach().double()
    previous = [stop, stop]
    shapes = [ngram_cache.get_token_shape(model.tokenizer.decode([token])) for token in range(log_probs.shape[1])]
    shapes[stop] = "EOS"
    positions = range(2, len(history))
    for logits, target in zip(log_probs, targets.tolist(), strict=True):
        probs = logits.exp().tolist()
        counts = [Counter(history[i] for i in positions if history[i - n : i] == previous[2 - n :]) for n in range(3)]
        shape_counts = Counter(shapes[history[i]] for i in positions if shapes[history[i - 1]] == shapes[previous[1]])
        shape_probs = Counter()
        for shape, prob in zip(shapes, probs, strict=True):
            shape_probs[shape] += prob
        for token, (shape, prob) in enumerate(zip(shapes, probs, strict=True)):
            terms = zip(counts[1:], ngram_cache.PHRASE_SCALES, ngram_cache.PHRASE_SMOOTHING, strict=True)
            cache_prob = sum(scale * count[token] / (count.total() + smoothing) for count, scale, smoothing in terms)
            logits[token] += ngram_cache.PHRASE_WEIGHT * math.log1p(cache_prob / prob)

            frequency = (training_counts[token] + 0.1) / (training_counts.total() + 0.1 * len(logits))
            prior_count = ngram_cache.WORD_SMOOTHING * frequency**0.5
            word_ratio = (counts[0][token] + prior_count) / (len(positions) * frequency + prior_count)
            logits[token] += ngram_cache.WORD_WEIGHT * math.log(word_ratio)

            ages = [positions[-1] - i for i in positions if history[i] == token]
            recent_count = sum(math.exp(-age / ngram_cache.RECENCY_TOKENS) for age in ages)
            recency_ratio = 1 + recent_count / ngram_cache.RECENCY_SMOOTHING / frequency
            logits[token] += ngram_cache.RECENCY_WEIGHT * math.log(recency_ratio)

            posterior_count = shape_counts[shape] + ngram_cache.SHAPE_SMOOTHING * shape_probs[shape]
            posterior = posterior_count / (shape_counts.total() + ngram_cache.SHAPE_SMOOTHING)
            logits[token] += ngram_cache.SHAPE_WEIGHT * math.log(posterior / shape_probs[shape])
        previous = [previous[1], target]
    return log_probs.log_softmax(-1), targets


def test_tokens_share_a_shape_by_leading_space_letter_case_and_first_mark():
    groups = [[" tea", " été"], ["tea", "n"], [" Tea", " I"], [" TEA"], ["4", " 42"], ["!", "!!"], [" !"], ["…", "🙂"]]
    shapes = [{ngram_cache.get_token_shape(text) for text in texts} for texts in [*groups, [""], [" ", "  "], ["\n"]]]
    assert all(len(group) == 1 for group in shapes)
    assert len(set().union(*shapes)) == len(shapes)


@pytest.mark.parametrize("kind", ["gpt2", "bart", "bloom"])
def test_scoring_and_decoding_follow_the_formula(backbone, kind):
    bot = create_bot(backbone, kind)
    reply = "i like red rain"
    expected, targets = compute_reference_log_probs(bot.model, reply)
    log_prob = bot.log_prob(reply, ["what ?"], history=HISTORY)
    assert log_prob == pytest.approx(float(expected[range(len(targets)), targets].sum()), abs=1e-3)
    assert log_prob > bot.log_prob(reply, ["what ?"]) + 1

    steps = []

    def force_target(input_ids, scores):
        steps.append(scores[0].clone())
        return scores.index_fill(1, targets[len(steps) - 1 : len(steps)], 1e4)

    assert bot.reply(["what ?"], history=HISTORY, logits_processor=[force_target]) == reply
    torch.testing.assert_close(torch.stack(steps).double(), expected, atol=1e-3, rtol=0)


def test_the_cache_works_in_a_module_that_was_cast_to_bf16(backbone):
    bot = create_bot(backbone, "gpt2")
    expected = bot.log_prob("i like red rain", ["what ?"], history=HISTORY)
    bot.model.ngram_cache.bfloat16()
    assert bot.log_prob("i like red rain", ["what ?"], history=HISTORY) == pytest.approx(expected, abs=0.05)


def test_each_row_of_a_batch_uses_its_own_history(backbone):
    bot = create_bot(backbone, "gpt2")
    histories = [HISTORY, [], ["no " * 900] * 3]
    for num_beams in (1, 2):
        options = {"max_new_tokens": 6, "num_beams": num_beams, "cache_weight": 10.0}
        expected = [[bot.reply(["what ?"], history=history, **options)] for history in histories]
        assert bot.generate_replies([["what ?"]] * 3, histories=histories, **options) == expected
        assert expected[1] != expected[2]


def test_the_cache_of_a_test_reply_holds_only_earlier_replies(backbone):
    model = ResponseGenerator(backbone(), cache_replies=1000).model
    log = tiny.generate_messages(people=3)
    times = {message["id"]: message["time"] for message in log}
    batch = next(iter(HistoryDataModule(log, test_fraction=0.3).loader("test", model)))
    rows = batch.labels.prompt_end_indices[:, 0].tolist()
    assert any(batch.speaker.pools)
    for example, row in zip(batch.examples, rows, strict=True):
        pool = batch.speaker.pools[row]
        assert example.reference not in pool
        assert all(times[text.split()[0]] <= times[example.reference.split()[0]] for text in pool)
