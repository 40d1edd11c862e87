"""The speed of MCP's two stages, without dropout, the optimizer included.

The learning rate is 0 on every side: the work is the same, and the losses stay comparable from round to round.
"""

from argparse import Namespace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import transformers
from measure import (
    FitRecorder,
    Result,
    assert_losses_close,
    merge_results,
    resolve_corpus,
    time_interleaved,
    time_with_warm_heap,
)
from pretrain_peers import PerExamplePeer, PerPairPeer

from inrole.datamodules import ContrastiveDataModule, HistoryDataModule
from inrole.lightning_modules import ProfilePretrainer, ResponseGenerator
from inrole.losses import InfoNCE
from inrole.models import EncoderSettings


class Sizes(NamedTuple):
    """The workload on one kind of device. The last field lists how many texts a peer may encode per forward pass."""

    stage1_batch_users: int
    stage2_epoch_users: int
    stage2_batch_replies: int
    micro_batch_sizes: tuple[int, ...]


SIZES = {"cpu": Sizes(10, 2, 64, (16, 32)), "cuda": Sizes(40, 8, 64, (256, 512))}


def _time_stage1(options: Namespace, encoder: EncoderSettings, pairs_per_user: int | None = None) -> Result:
    sizes = SIZES[options.device]
    losses = {task: InfoNCE() for task in ("response", "sequence", "user")}
    module = ProfilePretrainer(encoder, losses=losses, dropout=0.0, lr=0.0, backbone_lr=0.0)
    overrides = {"pairs_per_user": pairs_per_user} if pairs_per_user else {}
    source = resolve_corpus(options, "chitchat")
    data = ContrastiveDataModule(source, batch_users=sizes.stage1_batch_users, seed=options.seed, **overrides)
    recorder = FitRecorder(module, data, options.device)
    peer = PerPairPeer(module, options.device)
    recorder.time_warm_step()
    peer.load_batch(recorder.batches[-1])
    assert_losses_close(recorder.losses[-1], peer.run_step(sizes.micro_batch_sizes[0]), options.device)
    best_size = min(sizes.micro_batch_sizes, key=lambda size: time_with_warm_heap(lambda: peer.run_step(size)))
    suffix = "_one_each" if pairs_per_user else ""
    timers = {
        f"pairs_apart{suffix}": lambda: time_with_warm_heap(lambda: peer.run_step(best_size)),
        f"stage1{suffix}": recorder.time_warm_step,
    }
    figures = time_interleaved(timers, options.repeats)
    ratio = figures[f"pairs_apart{suffix}"] / figures[f"stage1{suffix}"]
    counts = {f"{task}_pairs{suffix}": len(pairs.labels) for task, pairs in recorder.batches[-1].pairs.items()}
    return Result({f"pretrain_vs_pairs{suffix}": ratio}, figures | counts)


def _time_stage2(options: Namespace, encoder: EncoderSettings) -> Result:
    """The paper's setup: each example has its own history, and the generator has the encoder's hidden size."""
    sizes = SIZES[options.device]
    source = resolve_corpus(options, "chitchat")
    all_data = HistoryDataModule(source)
    reply_counts = np.diff(all_data.get_timeline("train").offsets)
    candidates = np.flatnonzero((reply_counts >= 60) & (reply_counts < 100))
    users = np.random.default_rng(options.seed).choice(candidates, sizes.stage2_epoch_users, replace=False)
    speakers = [all_data.authors[user] for user in users]
    data = HistoryDataModule(source, speakers=speakers, batch_tokens=None, batch_replies=sizes.stage2_batch_replies)
    size = {"layers": 6, "width": transformers.AutoConfig.from_pretrained(encoder.backbone).hidden_size, "heads": 8}
    paper_settings = {"persona_order": "given", "context_turns": 1, "profile_tokens": 1, "train_encoder": True}
    module = ResponseGenerator(
        encoder.backbone, from_scratch=size, encoder=encoder, dropout=0.0, lr=0.0, profile_lr=0.0, **paper_settings
    )
    recorder = FitRecorder(module, data, options.device)
    recorder.fit()
    peer = PerExamplePeer(module, recorder.batches, options.device)
    run_peer_epoch = partial(peer.run_epoch, sizes.stage2_batch_replies, sizes.micro_batch_sizes[-1])
    assert_losses_close(recorder.compute_mean_loss(), run_peer_epoch(), options.device)
    timers = {
        "examples_apart": lambda: time_with_warm_heap(run_peer_epoch),
        "stage2": lambda: time_with_warm_heap(recorder.fit),
    }
    figures = time_interleaved(timers, options.repeats) | {"stage2_replies": len(peer.examples)}
    return Result({"stage2_vs_examples": figures["examples_apart"] / figures["stage2"]}, figures)


# `one_each` is stage 1 with one pair per task and user, instead of the default two.
PARTS = {"stage1": _time_stage1, "one_each": partial(_time_stage1, pairs_per_user=1), "stage2": _time_stage2}


def run_benchmark(options: Namespace) -> dict[str, Any]:
    selected = options.only or ["stage1", "stage2"]
    encoder = EncoderSettings(options.encoder, habits=0)
    results = [part(options, encoder) for name, part in PARTS.items() if name in selected]
    return merge_results(results) | {"encoder": options.encoder}
