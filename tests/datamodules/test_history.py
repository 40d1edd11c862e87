import re
from collections import Counter

import numpy as np
import pytest
import tiny

from inrole.datamodules import ContrastiveDataModule, HistoryDataModule
from inrole.datamodules.messages import segments
from inrole.datamodules.messages.cleaning import apply_paper_cleaning
from inrole.datamodules.pairs.mining import StepSpec
from inrole.lightning_modules import ResponseGenerator
from inrole.models import EncoderSettings, Past
from inrole.models.checkpoint import create_encoder

TASKS = ["response", "sequence", "user", "sample"]


def make_chat(*messages, conversation="c"):
    """Each item is "author: text", then optionally its link and its time."""
    rows = []
    for i, item in enumerate(messages):
        fields = (item,) if isinstance(item, str) else item
        line, link, time = (*fields, None, None)[:3]
        author, text = line.split(": ")
        rows.append({"id": i, "conversation": conversation, "author": author, "text": text, "reply_to": link})
        rows[-1]["time"] = i if time is None else time
    return rows


def make_unsplit_data(log, **options):
    return HistoryDataModule(log, val_fraction=0, test_fraction=0, **options)


def get_query_reply_pairs(data):
    replies = data.get_reply_indices("train")
    return list(zip(data.turns.get_texts(data.turns.parent[replies]), data.turns.get_texts(replies), strict=True))


def extract_message_ids(*texts):
    return {name for text in texts for name in re.findall(r"m\d+x", text or "")}


@pytest.fixture
def make_model(backbone):
    encoder = EncoderSettings(history=5, habits=32)
    return lambda **settings: ResponseGenerator(backbone(), encoder=encoder, **settings).model


def test_consecutive_messages_merge_within_pause_and_conversation(caplog):
    log = make_chat(
        "A: hi", "A: free later?", "B: yes", "B: after six", ("B: hello?", None, 9000), ("A: sorry", None, 9001)
    )
    log += make_chat("B: new chat", conversation="d")
    expected = [("hi\nfree later?", "yes\nafter six"), ("hello?", "sorry")]
    assert get_query_reply_pairs(make_unsplit_data(log)) == expected
    assert "2 (opens a conversation or thread), 1 (follows its author's own turn)" in caplog.text
    assert get_query_reply_pairs(make_unsplit_data(log[::-1])) == expected
    assert (
        get_query_reply_pairs(
            make_unsplit_data([{"author": message["author"], "text": message["text"]} for message in log[:4]])
        )
        == expected[:1]
    )
    assert (
        get_query_reply_pairs(
            make_unsplit_data([message | {"time": None} if message["id"] == 1 else message for message in log])
        )
        == expected
    )


def test_reply_links_override_order_and_invalid_links_are_dropped(caplog):
    log = make_chat("A: q", "B: other thread", ("C: a", 0), ("B: self", 3), ("A: gone", 99), ("B: x", 6), ("C: y", 5))
    log += make_chat(("D: from afar", 1), conversation="d")
    assert get_query_reply_pairs(make_unsplit_data(log)) == [("q", "a"), ("x", "y")]
    for reason in ("2 (answers a message that is absent)", "1 (answers itself)", "1 (answers a later message)"):
        assert reason in caplog.text
    sparse = make_chat("A: q", "B: r", "C: s", ("B: t", 0), "A: u")
    assert get_query_reply_pairs(make_unsplit_data(sparse)) == [("q", "r"), ("r", "s"), ("q", "t"), ("t", "u")]


def test_group_context_includes_speaker_names(make_model):
    log = make_chat("A: hi", "B: yo", "C: hey", "A: what", "B: no", "C: ok")
    for speaker_names, expected in (
        (True, ["A: hi\nB: yo", "hey", "A: what\nB: no", "ok"]),
        (False, ["hi\nyo", "hey"]),
    ):
        data = make_unsplit_data(log, speakers=["C"])
        segment = segments.build_segment(data.turns, data.get_reply_indices("train").tolist(), 3, speaker_names)
        assert segment.dialogue.turns[: len(expected)] == expected


def test_paper_cleaning_strips_and_drops_texts():
    dropped = Counter()
    texts = ["What the fuck is #this on https://x.org/a today 👍🏽 ?  Tell me", "too short 😀 ! ! !", "word " * 101]
    texts += ["#话题# 今天 天气 真的 很 好 啊", "今天天气真的很好啊朋友", "今天 天气 真的 很 nice 啊"]
    expected = ["What the is on today ? Tell me", "", "", "今天 天气 真的 很 好 啊", texts[4], ""]
    assert apply_paper_cleaning(texts, dropped) == expected
    assert dropped == {"under 5 words": 1, "over 100 words": 1, "mixed scripts": 1}
    log = make_chat("A: one two three four five", "B: OK 😀", "A: a b c d e", "B: f g h i j 😀")
    assert get_query_reply_pairs(make_unsplit_data(log, cleaning="paper")) == [("a b c d e", "f g h i j")]
    assert get_query_reply_pairs(make_unsplit_data(log))[0][1] == "OK 😀"


@pytest.mark.parametrize("seed", range(12))
def test_no_held_out_or_future_message_leaks_into_inputs(make_model, seed):
    log = tiny.generate_messages(seed, group=2 + seed % 3, links=[0, 0.3, 0.9, 0][seed % 4])
    messages_by_id = {message["id"]: message | {"order": (message["time"], i)} for i, message in enumerate(log)}
    fractions = {"val_fraction": 0.2, "test_fraction": 0.2}
    generator = make_model(retrieve=2, context_turns=[None, 1, 3][seed % 3], row_replies=1 + seed % 4)
    history_from = "other_conversations" if seed % 5 == 0 else "own"
    data = HistoryDataModule(log, history_queries=True, history_from=history_from, **fractions)

    seen = {}
    targets = {}
    for split in ("train", "valid", "test"):
        seen[split] = set()
        targets[split] = []
        for batch in data.loader(split, generator):
            for row, past in enumerate(batch.pasts):
                prompt = generator.tokenizer.decode(batch.inputs.input_ids[row, : batch.inputs.lengths[row]])
                seen[split] |= extract_message_ids(prompt, *past.replies, *past.queries)
            for reply, (row, column) in enumerate(batch.labels.prompt_end_indices.tolist()):
                target_ids = extract_message_ids(
                    generator.tokenizer.decode(batch.labels.targets[batch.labels.reply_indices == reply])
                )
                prompt = extract_message_ids(
                    generator.tokenizer.decode(batch.inputs.input_ids[row, batch.build_attention_mask()[row, column]])
                )
                history = extract_message_ids(*batch.pasts[row].replies)
                targets[split] += target_ids
                assert max(messages_by_id[name]["order"] for name in prompt | history) < min(
                    messages_by_id[name]["order"] for name in target_ids
                )
                assert {messages_by_id[name]["author"] for name in target_ids | history} == {
                    data.authors[batch.users[row]]
                }
                if history_from != "own":
                    assert not {messages_by_id[name]["conversation"] for name in target_ids} & {
                        messages_by_id[name]["conversation"] for name in history
                    }
        expected_ids = extract_message_ids(*data.turns.get_texts(data.get_reply_indices(split)))
        assert sorted(targets[split]) == sorted(expected_ids)  # each exactly once

    contrastive_data = ContrastiveDataModule(log, batch_users=6, **fractions)
    miner = contrastive_data.loader("train", create_encoder(EncoderSettings(history=5)).layout, TASKS).batches
    for text_pairs in (miner.draw_text_pairs(StepSpec(step, 0, 1)) for step in range(10)):
        seen["train"] |= extract_message_ids(
            *text_pairs.utterances, *(text for history in text_pairs.histories for text in history)
        )
    assert targets["valid"] and targets["test"]
    assert not seen["train"] & {*targets["valid"], *targets["test"]} and not seen["valid"] & {*targets["test"]}


def test_history_holds_latest_replies_and_may_be_empty(make_model):
    log = make_chat(*(f"{'AB'[i % 2]}: {i}" for i in range(20)))
    data = HistoryDataModule(log, val_fraction=0, test_fraction=0.5, speakers=["B"], history_queries=True)
    generator = make_model(context_turns=1, row_replies=1)
    pasts = [past for batch in data.loader("train", generator) for past in batch.pasts]
    assert Past([], []) in pasts and Past(["1", "3"], ["0", "2"]) in pasts
    examples = {example.reference: example for batch in data.loader("test", generator) for example in batch.examples}
    assert (examples["19"].author, examples["19"].history) == ("B", ["9", "11", "13", "15", "17"])
    for max_history in (2, 0):
        data.max_history = max_history
        assert {len(example.history) for batch in data.loader("test", generator) for example in batch.examples} == {
            max_history
        }


def test_other_user_history_excludes_current_conversation(make_model):
    log = tiny.generate_messages(chats=30)
    messages_by_id = {message["id"]: message for message in log}
    loader = HistoryDataModule(log, history_from="other_user").loader("test", make_model(retrieve=2))
    id_pairs = [
        (extract_message_ids(example.reference).pop(), name)
        for batch in loader
        for example in batch.examples
        for name in extract_message_ids(*example.history, *example.retrieved)
    ]
    assert len(id_pairs) > 50
    assert all(
        messages_by_id[target_id][key] != messages_by_id[other][key]
        for target_id, other in id_pairs
        for key in ("author", "conversation")
    )


def test_short_conversations_are_held_out_at_the_same_rate():
    log = [message for i in range(2000) for message in make_chat(f"A: q{i}", f"B: r{i}", conversation=str(i))]
    assert HistoryDataModule(log).counts == pytest.approx({"train": 1600, "valid": 200, "test": 200}, rel=0.2)


def test_split_by_user_logs_query_overlap(caplog):
    log = make_chat(*(f"{'AB'[i % 2]}: {i}" for i in range(61)))
    log += make_chat(*((f"{'CB'[i % 2]}: later {i}", None, 100 + i) for i in range(60)), conversation="d")
    data = HistoryDataModule(log, split_by="user")
    for user in range(3):
        splits = data.split[data.get_timeline("test").get_replies(user)]
        assert (np.diff(splits) >= 0).all() and np.mean(splits == 0) == pytest.approx(0.8, abs=0.04)
    queries = {query for query, _ in get_query_reply_pairs(data)}
    expected = np.mean([text in queries for text in data.turns.get_texts(data.get_reply_indices("test"))])
    assert data.compute_query_overlap() == expected > 0 and f"{expected:.0%} of the test replies" in caplog.text


def test_written_persona_precedes_retrieved_sentences(make_model):
    log = make_chat(
        "A: hi", "B: penguins waddle", "A: so", "B: fine", "A: hm", "B: right", "A: seen penguins?", "B: yes"
    )
    generator = make_model(retrieve=1, context_turns=1, row_replies=1)
    loader = make_unsplit_data(log, speakers=["B"], personas={"B": ["i sing"]}).loader("train", generator)
    [prompt] = [
        text for batch in loader for text in generator.tokenizer.batch_decode(batch.inputs.input_ids) if "seen" in text
    ]
    assert "i sing\npenguins waddle\n" in prompt and "right" not in prompt


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (make_chat("A: hi", "B: yo"), {"speakers": ["b"]}, r"names 'b'.*'A' \(1 turns\), 'B'"),
        (make_chat("A: hi", "A: anyone?"), {}, "nobody answers anyone else.*1 turns"),
        (make_chat("A: hi", "B: yo"), {"val_fraction": 1e-9, "test_fraction": 0}, "no replies for the valid split"),
        (make_chat("A: hi", "B: yo"), {"max_replies": {"val": 3}}, "one of train, valid, test"),
        (make_chat("A: hi", "B: yo"), {"split_by": "time"}, "one of conversation, user"),
    ],
)
def test_invalid_data_or_settings_raise_descriptive_error(log, options, message):
    with pytest.raises(ValueError, match=message):
        HistoryDataModule(log, **options)
