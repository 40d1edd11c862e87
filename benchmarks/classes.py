"""The public classes that no other benchmark times, from Python, on a small and a large input. No peer."""

import random
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from measure import FitRecorder, is_selected, read_all_dialogues, resolve_corpus, time_call, time_with_warm_heap

from inrole import losses, metrics
from inrole.datamodules import HistoryDataModule
from inrole.lightning_modules import ResponseGenerator
from inrole.models import Decoding, EncoderSettings, ModelVectors, NliJudge, baselines
from inrole.models.checkpoint import create_encoder

UPDATE_BATCH_SIZE = 64  # replies in each call of a metric's `update`
VOCABULARY_SIZE = 50_257

Timings = Iterator[tuple[str, float]]


def _time_metric(create_metric: Callable[[], Any], *columns: Any) -> float:
    def update_and_compute() -> None:
        metric = create_metric()
        for start in range(0, len(columns[0]), UPDATE_BATCH_SIZE):
            metric.update(*(column[start : start + UPDATE_BATCH_SIZE] for column in columns))
        metric.compute()

    return time_call(update_and_compute)


def time_metrics(options: Namespace) -> Timings:
    dialogues = read_all_dialogues(resolve_corpus(options, "persona-chat"))
    pool = [(d.turns[turn - 1], d.turns[turn], d.persona) for d in dialogues for turn in d.replies]
    vectors = ModelVectors(options.model)
    judge = NliJudge()
    for count in (UPDATE_BATCH_SIZE, 20_000):
        predictions, references, personas = map(list, zip(*random.Random(0).choices(pool, k=count), strict=True))
        log_probs = -torch.rand(count, 20)
        for names, columns in (
            ("Bleu SentenceBleu RougeL ConvAIF1 Cider", (predictions, references)),
            ("PersonaF1 PersonaCover", (predictions, personas)),
            ("Distinct Entropy", (predictions,)),
            ("Perplexity", (log_probs,)),
            ("WordPerplexity", (log_probs, references)),
            ("HitsAt1", (log_probs[:, 0], log_probs[:, 1:])),
        ):
            for name in names.split():
                yield f"{name}_{count}", _time_metric(getattr(metrics, name), *columns)
        yield f"Copied_{count}", _time_metric(lambda: metrics.Copied(reply for _, reply, _ in pool), predictions)
        seconds = _time_metric(lambda: metrics.EmbeddingSimilarity(vectors), predictions, references)
        yield f"EmbeddingSimilarity_{count}", seconds
        judged_count = min(count // 8, UPDATE_BATCH_SIZE)
        seconds = _time_metric(lambda: metrics.CScore(judge), predictions[:judged_count], personas[:judged_count])
        yield f"CScore_{judged_count}", seconds


def time_losses(options: Namespace) -> Timings:
    """Forward and backward, on unchunked tensors, as in a custom training loop."""
    for count in (16, 512):
        p, q = (torch.randn(count, VOCABULARY_SIZE).log_softmax(-1).requires_grad_() for _ in range(2))
        targets = torch.randint(VOCABULARY_SIZE, (count,))
        sides = torch.randn(2, 8 * count, 768, requires_grad=True)
        for name, inputs in (("ReplyNLL", (p, targets)), ("ConsistencyKL", (p, targets, q)), ("InfoNCE", (*sides,))):
            loss = getattr(losses, name)()
            yield (
                f"{name}_{len(inputs[0])}",
                time_with_warm_heap(lambda loss=loss, inputs=inputs: loss(*inputs).sum().backward()),
            )


def time_encoders(options: Namespace) -> Timings:
    """Profile vectors of one user and of many, with 20 replies each."""
    replies = list(HistoryDataModule(resolve_corpus(options, "chitchat")).iter_training_replies())
    for name, settings, max_users in (
        ("habits", EncoderSettings(), 2000),
        ("MiniLM", EncoderSettings(options.encoder), 50),
    ):
        encoder = create_encoder(settings, 0.0).eval()
        for count in (1, max_users):
            histories = [replies[start : start + 20] for start in range(0, 20 * count, 20)]
            yield f"SpeakerEncoder_{name}_{count}", time_call(partial(encoder.profile_vectors, histories))


def time_baselines(options: Namespace) -> Timings:
    """A step on 64 replies, and beam search for 64 with 4 beams. After 4 steps, most reach `max_new_tokens`."""
    max_replies = {"train": 1000, "test": 64}
    data = HistoryDataModule(
        resolve_corpus(options, "chitchat"), max_replies=max_replies, batch_tokens=None, batch_replies=64
    )
    for name in baselines.__all__:
        module = ResponseGenerator(network=getattr(baselines, name)(), context_turns=1, dropout=0.0)
        recorder = FitRecorder(module, data, "cpu")
        recorder.fit(max_steps=4)
        yield f"{name}_step", sum(recorder.seconds[1:]) / 3
        model = module.model.eval()
        [batch] = data.loader("test", module.model)
        yield (
            f"{name}_beams",
            time_with_warm_heap(lambda m=model, b=batch: m.prefill(b).generate_replies(Decoding(16, 4))),
        )


PARTS = {"metrics": time_metrics, "losses": time_losses, "encoders": time_encoders, "baselines": time_baselines}


def run_benchmark(options: Namespace) -> dict[str, Any]:
    figures = {}
    for part, time_part in PARTS.items():
        if not is_selected(options, part):
            continue
        for name, seconds in time_part(options):
            print(f"{name:32}{seconds:9.3f} s", file=sys.stderr)
            figures[f"{name}_seconds"] = seconds
    return {"ratios": {}, "figures": figures}
