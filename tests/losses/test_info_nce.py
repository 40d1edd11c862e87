import itertools
import math

import pytest
import torch
import torch.distributed as dist

from inrole.losses import InfoNCE, PairLoss, ReplyNLL
from inrole.losses.info_nce import compute_pair_accuracy


def make_pairs(pair_count=7, seed=0):
    torch.manual_seed(seed)
    anchors = torch.randn(pair_count, 5, dtype=torch.double, requires_grad=True)
    positives = torch.randn(pair_count, 5, dtype=torch.double, requires_grad=True)
    return anchors, positives, torch.randint(9, (pair_count, 2))


def compute_reference_loss(anchors, positives, labels, temperature, symmetric, mask):
    def compute_pair_loss(i, queries, keys):
        candidates = [
            j for j in range(len(queries)) if j == i or not (mask and {*labels[i].tolist()} & {*labels[j].tolist()})
        ]
        score = {j: (queries[i] @ keys[j] / queries[i].norm() / keys[j].norm() / temperature).exp() for j in candidates}
        return -(score[i] / sum(score.values())).log()

    directions = [(anchors, positives)]
    if symmetric:
        directions.append((positives, anchors))
    return torch.stack(
        [sum(compute_pair_loss(i, *sides) for sides in directions) / len(directions) for i in range(len(anchors))]
    )


@pytest.mark.parametrize(
    ("temperature", "symmetric", "mask"), list(itertools.product([1.0, 0.1], *[[False, True]] * 2))
)
def test_values_and_gradients_match_reference(temperature, symmetric, mask):
    anchors, positives, labels = make_pairs()
    actual = InfoNCE(temperature=temperature, symmetric=symmetric, mask=mask)(anchors, positives, labels)
    expected = compute_reference_loss(anchors, positives, labels, temperature, symmetric, mask)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    gradients = [torch.autograd.grad(values.sum(), (anchors, positives)) for values in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-6)


def test_temperature_is_optionally_trainable_and_clamped():
    anchors, positives, _ = make_pairs()
    assert not any(p.requires_grad for p in InfoNCE().parameters())
    loss = InfoNCE(temperature=0.5, learn_temperature=True)
    temperature = torch.tensor(0.5, requires_grad=True)
    loss(anchors, positives).sum().backward()
    compute_reference_loss(anchors, positives, None, temperature, True, False).sum().backward()
    assert float(loss.log_temperature.grad) == pytest.approx(float(temperature.grad) * 0.5, rel=1e-4)
    loss.log_temperature.data.fill_(-50)
    torch.testing.assert_close(loss(anchors, positives), InfoNCE(temperature=0.01)(anchors, positives))


def test_loss_is_zero_without_pairs_or_negatives():
    assert InfoNCE()(*make_pairs(0)).shape == (0,)
    anchors, positives, _ = make_pairs(3)
    values = InfoNCE()(anchors, positives, torch.zeros(3, dtype=torch.long))
    values.sum().backward()
    assert not values.any() and not anchors.grad.any()


def test_accuracy_ignores_false_negatives_and_counts_ties_as_misses():
    vectors = torch.tensor([[1.0, 0], [1, 0], [0, 1]])
    assert compute_pair_accuracy(vectors, vectors, torch.tensor([[0], [0], [1]])) == 1
    assert math.isclose(compute_pair_accuracy(vectors, vectors, torch.tensor([[0], [1], [2]])), 1 / 3, rel_tol=1e-6)


def test_pair_loss_from_spec_rejects_token_loss():
    for spec in (ReplyNLL(), "ReplyNLL"):
        with pytest.raises(ValueError, match="ReplyNLL"):
            PairLoss.from_spec(spec)


@pytest.mark.parametrize("split_index", [3, 0])
def test_distributed_loss_matches_single_process(tmp_path, split_index):
    def run_rank(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        anchors, positives, labels = make_pairs()
        shard = slice(split_index) if rank == 0 else slice(split_index, None)
        values = InfoNCE()(anchors[shard], positives[shard], labels[shard])
        torch.save((values.detach(), *torch.autograd.grad(values.sum(), (anchors, positives))), tmp_path / str(rank))

    torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
    first, second = (torch.load(tmp_path / name) for name in "01")
    anchors, positives, labels = make_pairs()
    values = InfoNCE()(anchors, positives, labels)
    expected = (values.detach(), *torch.autograd.grad(values.sum(), (anchors, positives)))
    torch.testing.assert_close((torch.cat([first[0], second[0]]), first[1] + second[1], first[2] + second[2]), expected)
