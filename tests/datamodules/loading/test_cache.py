import multiprocessing
import os
import pickle
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from inrole.datamodules import (
    ContrastiveDataModule,
    HistoryDataModule,
    PersonaDataModule,
    history,
    message_log,
)
from inrole.datamodules.loading import cache
from inrole.datamodules.messages import turns
from inrole.datamodules.messages.segments import MAX_TURN_GAP, assign_run_ids
from inrole.datamodules.readers import messages, read_messages
from inrole.lightning_modules import ProfilePretrainer, ResponseGenerator

LOG = tiny.generate_messages(chats=40, people=8, group=4, links=0.4)


@pytest.fixture
def source():
    return tiny.write_messages(Path("log.jsonl"), LOG)


def collect_tensors(loader):
    return [(batch.inputs.input_ids, batch.labels.targets, batch.users) for batch in loader]


def test_cached_data_matches_in_memory_data_without_rereading(source, load, monkeypatch):
    expected = collect_tensors(HistoryDataModule(LOG).loader("train", load()))
    dialogues = tiny.write_jsonl(Path("d.jsonl"), tiny.generate_dialogues(9))
    splits = PersonaDataModule(tiny.generate_dialogues(9)).splits
    HistoryDataModule(source)  # fills the cache
    PersonaDataModule(dialogues)
    monkeypatch.setattr(
        "inrole.datamodules.readers.sources.SourceFinder.parts", lambda *_: pytest.fail("the source was read again")
    )
    torch.testing.assert_close(collect_tensors(HistoryDataModule(source).loader("train", load())), expected)
    assert HistoryDataModule(source, test_fraction=0.3).counts["test"] > HistoryDataModule(source).counts["test"]
    assert PersonaDataModule(dialogues).splits == splits


@pytest.mark.parametrize("max_hashed_bytes", [0, 2**26])
def test_changed_source_invalidates_and_removes_cache_entry(source, monkeypatch, max_hashed_bytes):
    monkeypatch.setattr(cache, "MAX_HASHED_BYTES", max_hashed_bytes)
    before = HistoryDataModule(source)
    stat = Path(source).stat()
    Path(source).write_text(Path(source).read_text().replace("cat", "cow"))
    os.utime(source, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "cow" in str(HistoryDataModule(source).turns.text.to_pylist())
    assert "cat" in str(before.turns.text.to_pylist())
    assert len(list(Path("cache").rglob("turns-*"))) == 1


@pytest.mark.parametrize("name", ["text.arrow", "parent.npy", "plain.json"])
def test_truncated_cache_entry_is_logged_and_rebuilt(source, caplog, name):
    expected = HistoryDataModule(source).counts
    os.truncate(next(Path("cache").rglob(f"turns-*/{name}")), 100)
    assert HistoryDataModule(source).counts == expected and "is damaged" in caplog.text


def test_building_an_entry_removes_partial_writes_of_killed_processes(source):
    data_cache = cache.DataCache.for_sources(source)
    complete = data_cache.get_entry("complete").get_or_build(lambda: {"values": np.arange(3)})

    def exit_during_write():
        cache.Arrays.save = lambda *_: os._exit(1)
        data_cache.get_entry("partial").get_or_build(dict)

    process = multiprocessing.get_context("fork").Process(target=exit_during_write)
    process.start()
    process.join()
    assert len(list(data_cache.directory.iterdir())) == 2
    latest = data_cache.get_entry("latest").get_or_build(dict)
    assert set(data_cache.directory.iterdir()) == {complete.directory, latest.directory}


def test_unwritable_cache_falls_back_to_memory(source, monkeypatch, caplog):
    monkeypatch.setenv("INROLE_CACHE", source)
    assert HistoryDataModule(source).counts["train"] and "Set INROLE_CACHE" in caplog.text


def test_concurrent_processes_build_cache_entry_once(source, monkeypatch):
    def read_and_count(*args, read=message_log._read_turns):
        with Path("reads").open("a") as file:
            file.write("x")
        return read(*args)

    monkeypatch.setattr(message_log, "_read_turns", read_and_count)
    processes = [
        multiprocessing.get_context("fork").Process(target=ContrastiveDataModule, args=(source,)) for _ in range(4)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4 and Path("reads").read_text() == "x"


def test_pickled_dataset_memory_maps_cached_arrays():
    path = tiny.write_messages(Path("log.jsonl"), tiny.generate_messages(chats=400, people=8))
    loader = ContrastiveDataModule(path, batch_users=4).loader("train", ProfilePretrainer().encoder.layout, ["user"])
    pickled = pickle.dumps(loader.batches)
    step = loader.epoch_sampler.iter_epoch(0)[0]
    assert len(pickled) < 4000 and not pickle.loads(pickled).timeline.replies.flags.writeable
    assert pickle.loads(pickled).draw_text_pairs(step).histories == loader.batches.draw_text_pairs(step).histories


def test_turns_do_not_depend_on_block_size(monkeypatch):
    log = random.Random(0).sample(LOG + LOG[:20], len(LOG) + 20)
    expected = turns.make_turns(read_messages(log), 1800, "voice")
    for module, name in ((turns, "BLOCK_ROWS"), (messages, "BLOCK_ROWS"), (messages, "MAX_BUFFERED_ROWS")):
        monkeypatch.setattr(module, name, 17)
    np.testing.assert_equal(vars(turns.make_turns(read_messages(log), 1800, "voice")), vars(expected))


@pytest.mark.parametrize("seed", range(8))
def test_assign_run_ids_matches_reference_loop(seed):
    data = HistoryDataModule(tiny.generate_messages(seed, length=(2, 80), group=2 + seed % 3, links=seed / 8))
    replies = data.get_reply_indices("train")
    author = data.turns.author
    parent = data.turns.parent
    max_length = 1 + seed % 4

    def find_previous_turn(reply):
        ancestor = parent[reply]
        for _ in range(MAX_TURN_GAP):
            ancestor = parent[ancestor]
            if ancestor < 0:
                return None
            if author[ancestor] == author[reply]:
                return ancestor
        return None

    expected = []
    run_lengths = Counter()
    open_run_by_last_reply = {}
    for reply in replies:
        run_id = open_run_by_last_reply.pop(find_previous_turn(reply), len(run_lengths))
        expected.append(run_id)
        run_lengths[run_id] += 1
        if run_lengths[run_id] < max_length:
            open_run_by_last_reply[reply] = run_id
    assert assign_run_ids(data.turns, replies, max_length).tolist() == expected


@pytest.mark.parametrize(("architecture", "has_text_encoder"), [("gpt2", False), ("bart", True)])
def test_lazy_rows_match_eager_rows(source, backbone, settings, monkeypatch, architecture, has_text_encoder):
    encoder = settings() if has_text_encoder else settings(backbone=None)
    model = ResponseGenerator(backbone(architecture), encoder=encoder, retrieve=2).model

    def collect_epoch(**options):
        batches = list(HistoryDataModule(source, batch_tokens=600, **options).loader("train", model))
        assert all(
            batch.training.step_tokens == len(batch.labels.targets) and batch.inputs.input_ids.numel() < 900
            for batch in batches
        )
        return sorted(
            (ids[:length].tolist(), past)
            for batch in batches
            for ids, length, past in zip(batch.inputs.input_ids, batch.inputs.lengths, batch.pasts, strict=True)
        )

    expected = collect_epoch()
    monkeypatch.setattr(history, "LAZY_LAYOUT_THRESHOLD", 0)
    assert collect_epoch() == collect_epoch(num_workers=2) == expected
