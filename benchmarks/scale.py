"""From a generated log to the first batch of each stage, each time in a new process: `--messages` and a tenth of it.

The log has skewed users, one partner whom a third of them answer, and one user with a twentieth of all messages as
replies. Conversations overlap in time, a fifth of the messages continue a run, and a tenth have links.
"""

import json
import multiprocessing
import os
import resource
import sys
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import measure
import numpy as np

from inrole.datamodules import ContrastiveDataModule, HistoryDataModule
from inrole.lightning_modules import ProfilePretrainer, ResponseGenerator
from inrole.losses import InfoNCE
from inrole.models import EncoderSettings

MESSAGES_PER_USER = 200 / 3
MESSAGES_PER_CHAT = 10
CHATS_PER_BLOCK = 20_000


def _write_log(path: Path, message_count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    user_count = round(message_count / MESSAGES_PER_USER)
    chat_count = message_count // MESSAGES_PER_CHAT
    words = ["".join(rng.choice(list("etaoinshrdlucm"), rng.integers(2, 7))) for _ in range(20_000)]
    phrases = [" ".join(words[i % len(words)] for i in rng.zipf(1.2, rng.integers(1, 11))) for _ in range(50_000)]
    pairs = 2 + (rng.random((chat_count, 2)) ** 3 * (user_count - 2)).astype(int)
    hub_chat_count = round(user_count / 2.95)
    busiest_chat_count = int(message_count / 20 / 3.5)  # a chat holds about 3.6 replies of each side
    pairs[: user_count - 2, 1] = np.arange(2, user_count)
    pairs[:hub_chat_count, 0] = 0
    pairs[-busiest_chat_count:, 0] = 1
    rng.shuffle(pairs)
    with path.open("w") as file:
        for first_chat in range(0, chat_count, CHATS_PER_BLOCK):
            count = min(CHATS_PER_BLOCK, chat_count - first_chat)
            sides = (rng.random((count, MESSAGES_PER_CHAT)) < 0.8).cumsum(1) % 2
            authors = np.take_along_axis(pairs[first_chat : first_chat + count], sides, 1).ravel().tolist()
            starts = 1.5e9 + (first_chat + rng.random((count, 1)) * count) * 10
            times = (starts + rng.lognormal(3, 1, (count, MESSAGES_PER_CHAT)).cumsum(1)).ravel().astype(int)
            phrase_indices = rng.integers(len(phrases), size=(count * MESSAGES_PER_CHAT, 2)).tolist()
            is_linked = rng.random(count * MESSAGES_PER_CHAT) < 0.1
            order = times.argsort(kind="stable")
            for i, timestamp in zip(order.tolist(), times[order].tolist(), strict=True):
                message_id = first_chat * MESSAGES_PER_CHAT + i
                a, b = phrase_indices[i]
                link = f'"m{message_id - 1}"' if is_linked[i] and i % MESSAGES_PER_CHAT else "null"
                file.write(
                    f'{{"id": "m{message_id}", "conversation": "c{message_id // MESSAGES_PER_CHAT}", '
                    f'"author": "u{authors[i]}", "time": {timestamp}, '
                    f'"text": "{phrases[a]}, {phrases[b]}", "reply_to": {link}}}\n'
                )


def _measure_stage(path: str, stage: int, model: str, encoder: str, with_steps: bool) -> dict[str, float]:
    """Imports and loading the model are not timed. Memory is the process's peak RSS, mapped files included."""
    measure.silence_logging()
    if stage == 1:
        data_class = ContrastiveDataModule
        module = ProfilePretrainer()
    else:
        data_class = HistoryDataModule
        module = ResponseGenerator(model, dropout=0.0, encoder=EncoderSettings(), retrieve=4)

    start = time.perf_counter()
    data = data_class(path)
    next(iter(_create_loader(data, module)))
    figures = {"seconds": time.perf_counter() - start}
    figures["gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    if with_steps and stage == 1:
        figures["users"] = len(data.authors)
        figures["hub"] = np.diff(data.relations.repliers.offsets).max()
        figures["busiest"] = np.bincount(data.turns.author[data.turns.is_reply]).max()
    if with_steps:
        figures |= _time_loader_and_step(data, module, max_steps=4)
    if with_steps and stage == 1:
        losses = {task: InfoNCE() for task in ("response", "sequence", "user")}
        mcp_module = ProfilePretrainer(EncoderSettings(encoder, habits=0), losses=losses)
        mcp_figures = _time_loader_and_step(data, mcp_module, max_steps=2)
        figures |= {f"mcp_{name}": value for name, value in mcp_figures.items()}
    return {name: float(value) for name, value in figures.items()}


def _create_loader(data: Any, module: Any) -> Any:
    if isinstance(module, ProfilePretrainer):
        return data.loader("train", module.encoder.layout, list(module.losses))
    return data.loader("train", module.model)


def _time_loader_and_step(data: Any, module: Any, max_steps: int) -> dict[str, float]:
    batches = iter(_create_loader(data, module))
    next(batches)
    batch_seconds = measure.time_call(lambda: list(islice(batches, 20))) / 20
    recorder = measure.FitRecorder(module, data, "cpu")
    recorder.fit(max_steps=max_steps)
    return {"batch_seconds": batch_seconds, "step_seconds": float(np.median(recorder.seconds[1:])) - batch_seconds}


def run_benchmark(options: Namespace) -> dict[str, Any]:
    figures: dict[str, float] = {}
    for size, message_count in (("tenth", options.messages // 10), ("whole", options.messages)):
        with TemporaryDirectory() as directory:
            os.environ["INROLE_CACHE"] = directory
            path = Path(directory) / "log.jsonl"
            _write_log(path, message_count, options.seed)
            figures[f"{size}_file_gib"] = path.stat().st_size / 2**30
            # Stage 2 reads the file. Stage 1 then finds the turns in the cache, and adds its own indexes.
            passes = [("stage2_cold", 2), ("stage1_added", 1), ("stage2_cached", 2), ("stage1_cached", 1)]
            for name, stage in passes[: 4 if size == "whole" else 2]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    args = str(path), stage, options.model, options.encoder, name.endswith("cached")
                    stage_figures = pool.submit(_measure_stage, *args).result()
                figures |= {f"{size}_{name}_{key}": value for key, value in stage_figures.items()}
                print(size, name, json.dumps(stage_figures), file=sys.stderr, flush=True)
    tenth_seconds, whole_seconds = (
        figures[f"{size}_stage2_cold_seconds"] + figures[f"{size}_stage1_added_seconds"] for size in ("tenth", "whole")
    )
    peak_gib = max(value for name, value in figures.items() if name.endswith("_gib") and "file" not in name)
    ratios = {
        "time_vs_goal": 600 / whole_seconds,
        "memory_vs_goal": 6 / peak_gib,
        "cached_vs_goal": 10 / max(figures[f"whole_stage{stage}_cached_seconds"] for stage in (1, 2)),
        "growth_vs_goal": 12 * tenth_seconds / whole_seconds,
    }
    for name in ("stage1_cached_", "stage1_cached_mcp_", "stage2_cached_"):
        step, batch = (figures[f"whole_{name}{part}_seconds"] for part in ("step", "batch"))
        ratios[f"{name.replace('cached_', '')}loader_vs_step"] = step / batch
    return {"ratios": ratios, "figures": figures}
