import itertools
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import tiny

from inrole.datamodules import ContrastiveDataModule
from inrole.datamodules.pairs.augment import AUGMENTATIONS, Window
from inrole.datamodules.pairs.mining import StepSpec
from inrole.models import EncoderSettings

TASKS = ["response", "sequence", "user", "sample"]
LAYOUT = EncoderSettings(history=8, habits=16).layout()


def index_replies_by_text(data):
    """Each training reply's user, partner, time and conversation, by its text."""
    turns = data.turns
    replies = data.get_reply_indices("train")
    columns = (
        turns.author[replies],
        turns.author[turns.parent[replies]],
        turns.time[replies],
        turns.conversation[replies],
    )
    return dict(zip(turns.get_texts(replies), zip(*columns, strict=True), strict=True))


def get_pair_texts(text_pairs, task):
    items = text_pairs.utterances if task == "response" else text_pairs.histories
    return [(items[first], items[second]) for first, second, *_ in text_pairs.pairs[task]]


@pytest.mark.parametrize("shared_partners", [1, 2])
def test_every_pair_satisfies_its_task_definition(shared_partners):
    data = ContrastiveDataModule(
        tiny.generate_messages(chats=120, people=20), batch_users=10, shared_partners=shared_partners
    )
    replies = index_replies_by_text(data)
    times = defaultdict(list)
    partners = defaultdict(set)
    for text in data.turns.get_texts(data.get_timeline("train").replies):
        user, partner, time, _ = replies[text]
        times[user].append(time)
        partners[user].add(partner)
    gaps = [abs(second - first) for user_times in times.values() for first, second in itertools.pairwise(user_times)]
    assert [data.relations.response_gap, data.relations.burst_gap] == list(np.quantile(gaps, [0.25, 0.05]))

    miner = data.loader("train", LAYOUT, TASKS).batches
    has_disjoint_conversations = []
    for text_pairs in (miner.draw_text_pairs(StepSpec(seed, 0, 1)) for seed in range(8)):
        assert all(text_pairs.pairs[task] for task in TASKS)
        for first, second in get_pair_texts(text_pairs, "response"):
            assert first != second and replies[first][:2] == replies[second][:2]
            assert abs(replies[first][2] - replies[second][2]) <= data.relations.response_gap
        for history, view in get_pair_texts(text_pairs, "sequence"):
            assert {None} < {*view} < {*history, None}  # an encoder with mean pooling gets no swaps
        for first, second in get_pair_texts(text_pairs, "user"):
            user = replies[first[0]][0]
            other_user = replies[second[0]][0]
            assert user != other_user and len(partners[user] & partners[other_user]) >= shared_partners
        for first, second in get_pair_texts(text_pairs, "sample"):
            assert (
                first
                and second
                and not {*first} & {*second}
                and len({replies[text][0] for text in first + second}) == 1
            )
            has_disjoint_conversations.append(
                not {replies[text][3] for text in first} & {replies[text][3] for text in second}
            )
    assert np.mean(has_disjoint_conversations) > 0.6


def test_augmentations_mask_or_swap_expected_replies():
    window = Window(list("abcdefghij"), np.array([0, 0, 1, 1, 1, 2, 2, 2, 2, 2]), np.arange(10) % 4 == 1)
    for seed in range(20):
        views = {name: augment(window, np.random.default_rng(seed)) for name, augment in AUGMENTATIONS.items()}
        assert np.flatnonzero(views["partner"] < 0).tolist() in ([0, 1], [2, 3, 4], [5, 6, 7, 8, 9])
        assert (views["random"] < 0).sum() == 3
        assert views["burst"].tolist() == [0, -1, 2, 3, 4, -1, 6, 7, 8, -1]
        swapped = views["swap"]
        moved = swapped != np.arange(10)
        assert moved.sum() == 4 and (swapped[swapped] == np.arange(10)).all()
        assert (window.partners[swapped] != window.partners)[moved].all()


def test_augmentation_returns_none_if_it_changes_nothing_or_masks_everything():
    rng = np.random.default_rng(0)
    assert all(
        augment(Window(["a"], np.zeros(1), np.zeros(1, bool)), rng) is None for augment in AUGMENTATIONS.values()
    )
    one_partner = Window(list("abcd"), np.zeros(4), np.zeros(4, bool))
    assert [name for name, augment in AUGMENTATIONS.items() if augment(one_partner, rng) is not None] == ["random"]
    assert AUGMENTATIONS["swap"](Window(["a", "a"], np.arange(2), np.zeros(2, bool)), rng) is None


def test_task_without_pairs_is_logged_and_skipped(caplog):
    data = ContrastiveDataModule(tiny.generate_messages(people=2), batch_users=4)
    assert list(next(iter(data.loader("train", LAYOUT, TASKS))).pairs) == ["response", "sequence", "sample"]
    assert "Left out: the task 'user' has no pairs" in caplog.text
    with pytest.raises(ValueError, match="nothing to train on"):
        data.loader("train", LAYOUT, ["user"])
    data.augmentations = ["partner"]
    with pytest.raises(ValueError, match="no history can be augmented"):
        data.loader("train", LAYOUT, ["sequence"])
    with pytest.raises(ValueError, match="of only one"):
        ContrastiveDataModule(tiny.generate_messages(people=2), speakers=["p0"]).loader("train", LAYOUT, ["sample"])


def test_high_degree_partner_needs_no_quadratic_memory():
    log = [{"id": 0, "author": "star", "text": "hello"}]
    log += [{"author": f"fan{i}", "text": f"hi {i}", "reply_to": 0} for i in range(20_000)]
    tracemalloc.start()
    try:
        batch = next(iter(ContrastiveDataModule(log, batch_users=20).loader("train", LAYOUT, ["user"])))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(batch.pairs["user"].labels) == 40 and peak < 2**25  # all pairs would take gigabytes


def test_two_ranks_match_one_rank_with_double_batch_users():
    log = tiny.generate_messages(chats=40, people=14)
    single_rank = ContrastiveDataModule(log, batch_users=10).loader("train", LAYOUT, TASKS).batches
    two_ranks = ContrastiveDataModule(log, batch_users=5).loader("train", LAYOUT, TASKS).batches
    for task in TASKS:
        parts = [
            pair for rank in (0, 1) for pair in get_pair_texts(two_ranks.draw_text_pairs(StepSpec(3, rank, 2)), task)
        ]
        assert sorted(map(repr, parts)) == sorted(
            map(repr, get_pair_texts(single_rank.draw_text_pairs(StepSpec(3, 0, 1)), task))
        )
