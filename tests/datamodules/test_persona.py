import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

from inrole import Chatbot
from inrole.callbacks import GenerationMetrics
from inrole.cli import main
from inrole.datamodules import PersonaDataModule
from inrole.datamodules.loading import loader
from inrole.datamodules.loading.sampler import TokenBudgetSampler
from inrole.datamodules.splits import compute_conversation_keys
from inrole.evaluation.records import read_predictions
from inrole.lightning_modules import ResponseGenerator
from inrole.models import Decoding, Dialogue

PLAIN_SCRIPT = """
from types import SimpleNamespace
from inrole.datamodules.loading.loader import Loader

sampler = SimpleNamespace(iter_epoch=lambda *_: [0, 1])
print([batch for batch in Loader(["a", "b"], sampler, None, False, num_workers=1)])
"""


@pytest.mark.parametrize("seed", range(30))
def test_sampler_matches_greedy_reference_and_shards_evenly(seed):
    rng = random.Random(seed)
    count = rng.choice([1, 2, 50, 400])
    world_size = rng.randint(1, 4)
    max_length = rng.choice([3, 70])
    lengths = [rng.randint(1, max_length) for _ in range(count)]
    replies = [rng.randint(1, 4) for _ in range(count)]
    row_counts = [rng.randint(1, 2) for _ in range(count)]
    sampler = TokenBudgetSampler(lengths, replies, 64, 10, seed, row_counts)
    expected = [[]]
    for item in sorted(zip(lengths, replies, row_counts, strict=True)):
        batch_lengths, batch_replies, batch_rows = zip(*expected[-1], item, strict=True)
        if expected[-1] and (max(batch_lengths) * sum(batch_rows) > 64 or sum(batch_replies) > 10):
            expected.append([])
        expected[-1].append(item)
    for epoch in range(2):
        specs_by_rank = [list(sampler.iter_epoch(epoch, rank, world_size)) for rank in range(world_size)]
        assert {len(specs) for specs in specs_by_rank} == {sampler.count_batches_per_rank(world_size)}
        assert sorted(row for specs in specs_by_rank for spec in specs for row in spec.rows) == list(range(count))
        single_rank_specs = list(sampler.iter_epoch(epoch))
        assert single_rank_specs == [spec for specs in zip(*specs_by_rank, strict=True) for spec in specs if spec.rows]
        assert sorted(
            [(lengths[i], replies[i], row_counts[i]) for i in spec.rows] for spec in single_rank_specs
        ) == sorted(expected)
    assert list(sampler.iter_epoch(0)) == list(sampler.iter_epoch(0)) != list(sampler.iter_epoch(1))


def test_padding_is_under_five_percent(load):
    model = load()
    batches = list(
        PersonaDataModule(tiny.generate_dialogues(400), batch_tokens=256).loader("train", model.layout, model.tokenizer)
    )
    assert sum(int(batch.inputs.lengths.sum()) for batch in batches) > 0.95 * sum(
        batch.inputs.input_ids.numel() for batch in batches
    )


def test_persona_is_reshuffled_deterministically_each_epoch(load):
    def collect_orders(persona_order, split="train", seed=0):
        model = load(persona_order=persona_order)
        dialogue = Dialogue(list("abc"), ["x", "y"])
        data = PersonaDataModule([dialogue], val_source=[Dialogue(list("abc"), ["u", "v"])], seed=seed)
        batches = data.loader(split, model.layout, model.tokenizer)
        return [model.tokenizer.decode(batch.inputs.input_ids[0, 1:7:2]) for _ in range(40) for batch in batches]

    assert len(set(collect_orders("shuffled"))) == 6
    assert collect_orders("shuffled") == collect_orders("shuffled") != collect_orders("shuffled", seed=1)
    assert set(collect_orders("given")) == set(collect_orders("shuffled", "valid")) == {"abc"}


def test_spawned_workers_give_the_same_batches(load, monkeypatch):
    model = load(persona_order="shuffled")

    def collect_epoch(num_workers):
        data = PersonaDataModule(tiny.generate_dialogues(20), batch_tokens=200, num_workers=num_workers)
        return [
            (batch.inputs.input_ids, batch.permuted_batch.inputs.input_ids)
            for batch in data.loader("train", model.layout, model.tokenizer, True)
            if batch.permuted_batch
        ]

    expected = collect_epoch(0)
    monkeypatch.setattr(loader, "WORKER_START_METHOD", "spawn")
    assert len(expected) > 1
    torch.testing.assert_close(collect_epoch(2), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, workers are spawned")
def test_workers_need_no_main_guard():
    Path("plain.py").write_text(PLAIN_SCRIPT)
    assert subprocess.check_output([sys.executable, "plain.py"], text=True) == "['a', 'b']\n"


def test_batch_replies_limits_batch_size(load):
    model = load()
    data = PersonaDataModule(tiny.generate_dialogues(30, turns=(2, 14)), batch_tokens=None, batch_replies=4)
    counts = [len(batch.labels.prompt_end_indices) for batch in data.loader("train", model.layout, model.tokenizer)]
    assert max(counts) == 4 and sum(counts) == len(tiny.list_replies(data.splits["train"]))


def test_mirrored_dialogues_share_a_split():
    originals = tiny.generate_dialogues(60, turns=(6, 6))
    mirrored = [
        Dialogue([], ["__SILENCE__", *(turn.upper() for turn in dialogue.turns[:-1])]) for dialogue in originals
    ]
    splits = PersonaDataModule(originals + mirrored, val_fraction=0.25, test_fraction=0.25).splits
    numbers = [{(dialogue.turns[0] or dialogue.turns[1]).split()[0] for dialogue in part} for part in splits.values()]
    assert [len(part) for part in splits.values()] == [60, 30, 30]
    assert [len(part) for part in numbers] == [30, 15, 15]


def test_split_is_independent_of_seed_and_order():
    data = tiny.generate_dialogues(50)
    assert (
        PersonaDataModule(data, seed=1).splits["valid"] == PersonaDataModule(data[::-1], seed=2).splits["valid"][::-1]
    )


def test_validation_split_becomes_test_split_if_source_has_none():
    data = tiny.generate_dialogues(40)
    splits = PersonaDataModule({"train": data[:20], "valid": data[20:]}).splits
    assert splits["test"] == data[20:] and (len(splits["train"]), len(splits["valid"])) == (19, 1)
    given = {"train": data[:20], "valid": data[20:30], "test": data[30:]}
    assert PersonaDataModule(given).splits == given


def test_held_out_dialogues_are_excluded_from_training():
    data = tiny.generate_dialogues(10)
    assert PersonaDataModule(data, data[:2], data[2:4]).splits["train"] == data[4:]
    with pytest.raises(ValueError, match="nothing to train on"):
        PersonaDataModule(data, data)


def test_empty_validation_split_raises():
    with pytest.raises(ValueError, match="validation split is empty"):
        PersonaDataModule(tiny.generate_dialogues(1))


def test_partner_persona_is_in_input_only_if_enabled(load):
    model = load()
    data = [Dialogue(["i sing"], ["a", "yes"], ["i run"])]
    for partner_persona in (False, True):
        [batch] = PersonaDataModule(test_source=data, partner_persona=partner_persona).loader(
            "test", model.layout, model.tokenizer
        )
        assert ("partner: i run" in model.tokenizer.decode(batch.inputs.input_ids[0])) == partner_persona
        assert batch.examples[0].persona == ["i sing"]


def test_max_dialogues_and_test_split_select_dialogues():
    data = tiny.generate_dialogues(100)
    full = PersonaDataModule(data).splits
    limited = PersonaDataModule(data, max_dialogues={"train": 7, "test": 2}).splits
    assert limited == {"train": full["train"][:7], "valid": full["valid"], "test": full["test"][:2]}
    assert PersonaDataModule(data, test_split="valid").splits == full | {"test": full["valid"]} != full
    with pytest.raises(ValueError, match="a key of max_dialogues must be one of train, valid, test, not 'val'"):
        PersonaDataModule(data, max_dialogues={"val": 1})


def test_dialogues_with_a_common_opening_are_separate_conversations():
    opening = ["Hi!", "Hey there"]
    dialogues = [Dialogue([], opening + dialogue.turns) for dialogue in tiny.generate_dialogues(200, turns=(6, 6))]
    shortened_copies = [Dialogue([], dialogue.turns[:4]) for dialogue in dialogues[:100]]
    splits = PersonaDataModule([*dialogues, *shortened_copies, Dialogue([], opening)]).splits
    conversations = {name: {tuple(dialogue.turns[2:3]) for dialogue in part} for name, part in splits.items()}
    assert {name: len(keys) for name, keys in conversations.items()} == {"train": 181, "valid": 10, "test": 10}
    assert len(set.union(*conversations.values())) == 201


def test_a_long_dialogue_shares_a_key_with_its_alternative_endings():
    turns = [f"this is turn number {index} of a long talk" for index in range(6)]
    dialogues = [Dialogue([], turns), *(Dialogue([], [*turns, "so?", f"ending {index}"]) for index in range(20))]
    assert len(set(compute_conversation_keys(dialogues))) == 1


def test_a_message_of_weight_0_is_context_only(load):
    roles = ["user", "assistant", "user", "assistant", "assistant", "assistant"]
    texts = ["what", "the cat", "i sing", "no", "a dog", "yes"]
    weights = [1, 0, 0, 1, 0, 1]
    messages = [
        {"role": role, "content": text, "weight": weight}
        for role, text, weight in zip(roles, texts, weights, strict=True)
    ]
    Path("chat.jsonl").write_text(json.dumps({"messages": messages}))
    main(["import", "chat.jsonl", "--out", "imported"])
    model = load()
    for source in ("chat.jsonl", "imported/dialogues.parquet"):
        data = PersonaDataModule(source, val_fraction=0, test_fraction=0)
        [batch] = data.loader("train", model.layout, model.tokenizer)
        assert model.tokenizer.decode(batch.labels.targets) == "no</s>yes</s>"
        assert all(text in model.tokenizer.decode(batch.inputs.input_ids[0]) for text in texts)
    with pytest.raises(ValueError, match=r"row 1: a message's `weight` must be 0 or 1, not 0\.5"):
        PersonaDataModule([{"messages": [messages[0], messages[1] | {"weight": 0.5}]}])


def test_predict_answers_a_dialogue_that_ends_with_the_partner(backbone):
    module = ResponseGenerator(backbone())
    data = PersonaDataModule(test_source=[{"turns": ["any pets ?"]}, {"turns": ["hi", "hello", "sport ?"]}])
    callback = GenerationMetrics(Decoding(5))
    tiny.create_trainer(callbacks=[callback]).predict(module, data)
    rows = callback.predictions
    assert [(row["dialogue"], row["query"], "unanswered" in row) for row in rows] == [
        (0, "any pets ?", True),
        (1, "hi", False),
        (1, "sport ?", True),
    ]
    bot = Chatbot(module.model)
    assert rows[0]["prediction"] == bot.reply(["any pets ?"], max_new_tokens=5)
    assert rows[2]["prediction"] == bot.reply(["hi", "hello", "sport ?"], max_new_tokens=5)
    assert [row["reference"] for row in read_predictions("predictions.jsonl")] == ["hello"]
