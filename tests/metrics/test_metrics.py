import math
import random
import re
import string
from collections import Counter

import numpy as np
import pytest
import sacrebleu
import torch
import torch.distributed as dist
from nltk import ngrams
from nltk.metrics.agreement import AnnotationTask
from nltk.translate import bleu_score
from pycocoevalcap.bleu.bleu import Bleu as CocoBleu
from pycocoevalcap.cider.cider import Cider as CocoCider
from pycocoevalcap.rouge.rouge import Rouge as CocoRouge
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats

from inrole import metrics
from inrole.metrics import embedding, encode, encode_personas, score, tokenize

pytestmark = pytest.mark.filterwarnings("ignore:\\s*The hypothesis contains 0 counts")
SEEDS = pytest.mark.parametrize("seed", range(4))
VECTORS = dict(zip("abcd", np.random.default_rng(0).normal(size=(4, 5)), strict=True))  # "e" is unknown


def make_texts(seed, min_words=0, count=60, words="abcde"):
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(min_words, rng.choice([4, 12, 30])))) for _ in range(count)]


def make_personas(seed, words="bcdefghjklmnopqrstuvw"):
    rng = random.Random(seed)
    pool = make_texts(seed, 1, 25, words)
    return [rng.choices(pool, k=rng.randint(0, 5)) for _ in range(60)]


def get_vectors(words):
    return torch.tensor(np.array([VECTORS.get(word, np.zeros(5)) for word in words]).reshape(-1, 5))


def predict_entailment(replies, sentences):
    return torch.tensor([(len(a) + len(b)) % 3 - 1 for a, b in zip(replies, sentences, strict=True)])


def approx(expected):
    return pytest.approx(expected, abs=1e-6)


def compute_f1(match_count, prediction_length, reference_length):
    if not match_count:
        return 0
    return 2 / (prediction_length / match_count + reference_length / match_count)


@SEEDS
def test_bleu_rouge_and_cider_match_pycocoevalcap(seed):
    words = "abcde" if seed else string.ascii_lowercase
    predictions = make_texts(seed, words=words)
    references = make_texts(seed + 99, min_words=1, words=words)
    predictions[:9] = references[:9]
    coco_inputs = [{i: [text] for i, text in enumerate(side)} for side in (references, predictions)]
    encoded = encode(predictions, references)
    expected, _ = CocoBleu(4).compute_score(*coco_inputs, verbose=0)
    assert [float(metrics.bleu(*encoded, n=n)) for n in (1, 2, 3, 4)] == approx(expected)
    assert metrics.rouge_l(*encoded).tolist() == approx(CocoRouge().compute_score(*coco_inputs)[1].tolist())
    assert metrics.cider(*encoded).tolist() == approx(CocoCider().compute_score(*coco_inputs)[1].tolist())


@SEEDS
def test_bleu_and_rouge_match_nltk_sacrebleu_and_rouge_score(seed):
    predictions = make_texts(seed)
    references = make_texts(seed + 99, min_words=1)
    encoded = encode(predictions, references)
    pairs = list(zip(references, predictions, strict=True))
    corpus = sacrebleu.corpus_bleu(predictions, [references], "none", tokenize="none")
    assert float(metrics.bleu(*encoded)) == approx(corpus.score / 100)
    for n in (1, 2, 3, 4):
        expected = [bleu_score.sentence_bleu([r.split()], p.split(), [1 / n] * n) for r, p in pairs]
        assert metrics.sentence_bleu(*encoded, n).tolist() == approx(expected)
    rouge_results = [RougeScorer(["rougeL"]).score(*pair)["rougeL"] for pair in pairs]
    assert metrics.rouge_l(*encoded, 1).tolist() == approx([result.fmeasure for result in rouge_results])
    assert metrics.rouge_l(*encoded, math.inf).tolist() == approx([result.recall for result in rouge_results])


def test_score_matches_values_of_reference_scripts():
    predictions = ["i like green tea", "tea tea is good", "no"]
    references = ["i like black tea a lot", "the tea is good", "not today"]
    result = score([{"prediction": p, "reference": r} for p, r in zip(predictions, references, strict=True)]).summary()
    expected = {"bleu1": 0.47769, "bleu2": 0.41369, "sentence_bleu1": 0.40163, "sentence_bleu2": 0.33679}
    expected |= {"rouge_l": 0.44304, "rouge_l_f1": 0.45, "cider": 2.22547, "f1": 0.50794, "distinct1": 7 / 9}
    expected |= {"distinct2": 1, "distinct2_joined": 7 / 9, "entropy1": 1.83102, "entropy2": 1.79176}
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-5) and "p_f1" not in result
    result = score([{"prediction": "I like tea, too!", "reference": "", "history": ["i like tea", "i hate rain"]}])
    assert (result.summary()["p_f1"], result.summary()["p_cover_dhap"]) == approx((2 / 3, 2 * math.log(2)))


@SEEDS
def test_convai_f1_matches_normalized_multiset_f1(seed):
    words = ["The", "a", "an", "I'm", "i", "m", "dog.", "dog", "well-read", "read", "!", "x_y", "$5", "5"]
    predictions = make_texts(seed, words=words)
    references = make_texts(seed + 9, words=words)

    def count_normalized_words(text):
        return Counter(
            re.sub(r"\b(a|an|the)\b", " ", re.sub(f"[{re.escape(string.punctuation)}]", " ", text.lower())).split()
        )

    pairs = zip(map(count_normalized_words, predictions), map(count_normalized_words, references), strict=True)
    expected = [compute_f1((a & b).total(), a.total(), b.total()) for a, b in pairs]
    assert metrics.convai_f1(*encode(predictions, references)).tolist() == approx(expected)


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_distinct_and_entropy_match_nltk_ngram_counts(n):
    replies = [text.split() for text in make_texts(n)]
    reply_ngrams = [list(ngrams(words, n)) for words in replies]
    [encoded] = encode(make_texts(n))
    pooled = Counter(gram for grams in reply_ngrams for gram in grams)
    flat = [word for words in replies for word in words]
    assert float(metrics.distinct(encoded, n)) == approx(len(pooled) / pooled.total())
    assert float(metrics.distinct(encoded, n, "joined")) == approx(len({*ngrams(flat, n)}) / len(flat))
    assert metrics.distinct(encoded, n, "per_reply").tolist() == approx(
        [len({*grams}) / max(1, len(grams)) for grams in reply_ngrams]
    )
    assert float(metrics.entropy(encoded, n)) == approx(stats.entropy(list(pooled.values())))


@SEEDS
def test_persona_scores_match_reference_formulas(seed):
    predictions = make_texts(seed + 9, words="bcdefgxyz")
    personas = make_personas(seed)
    encoded = encode_personas(predictions, personas)
    all_sentences = {text for persona in personas for text in persona}
    document_frequency = Counter(word for text in all_sentences for word in {*text.split()})
    expected = {"f1": [], "msp": [], "dhap": [], "percvae": []}
    for text, persona in zip(predictions, personas, strict=True):
        predicted = {*text.split()}
        sets = [{*sentence.split()} for sentence in persona]
        persona_words = set().union(*sets)
        shared = [predicted & words for words in sets if predicted & words]
        expected["f1"].append(compute_f1(len(predicted & persona_words), len(predicted), len(persona_words)))
        rank = {
            word: 1 + sum(count > document_frequency[word] for count in document_frequency.values())
            for word in predicted
        }
        sentences = {
            "msp": [
                sum(math.log(len(all_sentences) / document_frequency[w]) for w in s) / len(text.split()) for s in shared
            ],
            "dhap": [sum(math.log(len(persona) / sum(w in words for words in sets)) for w in s) for s in shared],
            "percvae": [np.mean([1 / (1 + math.log(1 + 1e6 / rank[w] ** 1.07)) for w in s]) for s in shared],
        }
        for variant, values in sentences.items():
            expected[variant].append(max(values, default=0))
    assert metrics.persona_f1(*encoded).tolist() == approx(expected.pop("f1"))
    for variant, values in expected.items():
        assert metrics.persona_cover(*encoded, variant).tolist() == approx(values)
    sums = [
        int(predict_entailment([text] * len(persona), persona).sum())
        for text, persona in zip(predictions, personas, strict=True)
    ]
    assert metrics.c_score(predictions, personas, predict_entailment).tolist() == sums


@SEEDS
def test_embedding_scores_match_reference_formulas(seed, monkeypatch):
    monkeypatch.setattr(embedding, "MAX_BATCH_WORDS", 100)
    predictions = make_texts(seed)
    references = make_texts(seed + 9)

    def compute_cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    def compute_greedy_score(a, b):
        return np.mean([max(compute_cosine(x, y) for y in b) for x in a])

    formulas = {
        "average": lambda a, b: compute_cosine(a.sum(0), b.sum(0)),
        "extrema": lambda a, b: compute_cosine(
            *(np.array([max(column, key=abs) for column in side.T]) for side in (a, b))
        ),
        "extrema_max": lambda a, b: compute_cosine(a.max(0), b.max(0)),
        "greedy": lambda a, b: (compute_greedy_score(a, b) + compute_greedy_score(b, a)) / 2,
    }
    known = [[np.array([VECTORS[w] for w in t.split() if w in VECTORS]) for t in s] for s in (predictions, references)]
    for name, values in metrics.embedding_scores(*encode(predictions, references), get_vectors).items():
        assert values.tolist() == approx(
            [formulas[name](a, b) if len(a) and len(b) else 0 for a, b in zip(*known, strict=True)]
        )


def test_fleiss_kappa_matches_nltk_multi_pi():
    ratings = torch.arange(40)[:, None] % 2 + torch.randint(2, (40, 4), generator=torch.Generator().manual_seed(0))
    task = AnnotationTask(
        [
            (rater, item, value)
            for item, item_ratings in enumerate(ratings.tolist())
            for rater, value in enumerate(item_ratings)
        ]
    )
    assert float(metrics.fleiss_kappa(ratings)) == approx(task.pi())
    assert metrics.fleiss_kappa(torch.ones(5, 3)).isnan() and metrics.fleiss_kappa(ratings[:, :1]).isnan()


def test_copied_matches_lines_ignoring_case_and_whitespace():
    training = ["See you at six.", "ok\nI will bring the very old maps"]
    replies = ["see you at six .", "i will bring the very old maps", "OK", "ok\nsomething new", "", "see you"]
    assert metrics.copied(replies, iter(training)).tolist() == [True, True, True, False, False, False]
    result = score([{"prediction": text, "reference": ""} for text in replies], training=training).summary()
    assert (result["copied"], result["copied_long"]) == approx((3 / 6, 1 / 6))


def test_hits_at_1_counts_tie_as_miss():
    assert metrics.HitsAt1()(torch.tensor([0.0, 1, 2]), torch.tensor([[0.0, -1], [0, -math.inf], [3, 0]])) == approx(
        1 / 3
    )


@pytest.mark.parametrize("text", ["今天天气很好", "Привет, как дела?", "नमस्ते दुनिया मेरे दोस्त", "😀 ok then go"])
def test_identical_texts_get_maximum_score_in_any_script(text):
    result = score([{"prediction": t, "reference": t, "persona": [t]} for t in (text, "w x y z")]).summary()
    assert [result[name] for name in ("bleu4", "rouge_l", "f1", "p_f1", "cider")] == approx([1, 1, 1, 1, 10])


def test_encode_matches_tokenize_on_unicode_text():
    assert tokenize("I\u2019m OK,ok?我爱abc नमस्ते") == ["i'm", "ok", ",", "ok", "?", "我", "爱", "abc", "नमस्ते"]
    texts = make_texts(0, words=["Ab,", "我爱", "\u00b4", "\u0301", "ΟΣ", "\x1c", "\u00a0", "'", "ﬁ", "👩\u200d👩"])
    [words] = encode(texts)
    decoded = [[words.vocabulary[i] for i in ids] for ids in words.ids.split(words.lengths.tolist())]
    assert decoded == [tokenize(text) for text in texts]


@pytest.mark.parametrize("text", ["", "."])
def test_empty_predictions_count_in_denominator(text):
    assert metrics.RougeL()([text, text, "a b"], ["a", "a", "a b"]) == approx(1 / 3)
    result = score([{"prediction": text, "reference": "", "persona": []}], vectors=get_vectors, training=[]).summary()
    assert all(map(math.isfinite, result.values())) and result["bleu1"] == result["p_cover"] == 0
    assert score([{"prediction": text, "reference": reference} for reference in "ab"]).summary()["cider"] == 0


@pytest.mark.parametrize("row_count", [1, 3])
def test_scores_without_idf_are_reported_as_undefined(row_count):
    row = {"prediction": "i keep bees", "reference": "i keep bees", "persona": ["i keep bees"]}
    scores = score([row] * row_count)
    assert scores.undefined.keys() == {"cider", "p_cover", "p_cover_dhap"}
    assert not scores.undefined.keys() & scores.summary().keys() and scores.summary()["bleu1"] == 1
    assert metrics.Cider()(["i keep bees"] * row_count, ["i keep bees"] * row_count).isnan()
    assert not score([row, {"prediction": "no", "reference": "no", "persona": ["no", "yes"]}]).undefined


@pytest.mark.parametrize("function", [metrics.bleu, metrics.rouge_l, metrics.cider, metrics.convai_f1])
def test_lists_of_unequal_length_are_rejected(function):
    with pytest.raises(ValueError, match="equally long"):
        function(*encode(["a", "b"], ["a"]))


def build_metric_cases():
    """Return the expected scores, and each metric instance with its `update` arguments, by score name."""
    predictions = make_texts(0)
    references = make_texts(1)
    personas = make_personas(0, "bcdefg")
    with_references = (predictions, references)
    with_personas = (predictions, personas)
    rows = [
        {"prediction": p, "reference": r, "persona": k}
        for p, r, k in zip(predictions, references, personas, strict=True)
    ]
    return score(rows, vectors=get_vectors, judge=predict_entailment, training=predictions[:9]).summary(), {
        "bleu2": (metrics.Bleu(2), with_references),
        "sentence_bleu3": (metrics.SentenceBleu(3), with_references),
        "rouge_l_recall": (metrics.RougeL(math.inf), with_references),
        "cider": (metrics.Cider(), with_references),
        "f1": (metrics.ConvAIF1(), with_references),
        "embedding_greedy": (metrics.EmbeddingSimilarity(get_vectors, "greedy"), with_references),
        "p_f1": (metrics.PersonaF1(), with_personas),
        "p_cover": (metrics.PersonaCover(), with_personas),
        "c_score": (metrics.CScore(predict_entailment), with_personas),
        "distinct2": (metrics.Distinct(2), (predictions,)),
        "entropy3": (metrics.Entropy(3), (predictions,)),
        "copied": (metrics.Copied(predictions[:9]), (predictions,)),
    }


def test_metric_classes_are_invariant_to_batching():
    expected, cases = build_metric_cases()
    for name, (metric, sides) in cases.items():
        for start in range(0, 70, 7):
            update_metric = metric if start == 7 else metric.update  # one batch goes through `forward`
            update_metric(*(side[start : start + 7] for side in sides))
        assert float(metric.compute()) == approx(expected[name]), name


def check_metrics_on_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=3)
    expected, cases = build_metric_cases()
    for name, (metric, sides) in cases.items():
        if rank:  # rank 0 gets no update
            metric.update(*(side[:23] if rank == 1 else side[23:] for side in sides))
        assert float(metric.compute()) == approx(expected[name]), name
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_metric_classes_are_invariant_to_world_size(tmp_path):
    assert (
        torch.multiprocessing.start_processes(check_metrics_on_rank, (tmp_path / "store",), 3, start_method="fork")
        is None
    )


def test_perplexity_is_per_token_or_per_word():
    per_token = metrics.Perplexity()
    per_word = metrics.WordPerplexity()
    for probabilities, text in (([0.5], "a b"), ([0.25, 0.125], "c.")):
        per_token.update(torch.tensor(probabilities).log())
        per_word.update(torch.tensor(probabilities).log(), [text])
    assert (per_token.compute(), per_word.compute()) == approx((4, 2))
