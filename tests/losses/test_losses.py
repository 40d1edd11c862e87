import copy

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

from inrole.losses import ConsistencyKL, ReplyNLL, TokenLoss

TARGETS = torch.tensor([0, 3, 6, 1])
OTHER_LEADS = torch.tensor([True, False, True, False])


def make_log_probs():
    logits = 3 * torch.randn(2, 4, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return [view.log_softmax(-1).requires_grad_() for view in logits]


def test_nll_matches_cross_entropy():
    p, _ = make_log_probs()
    torch.testing.assert_close(ReplyNLL()(p, TARGETS), torch.nn.functional.cross_entropy(p, TARGETS, reduction="none"))


@pytest.mark.parametrize(
    ("divergence", "reference"),
    [
        ("forward", lambda p, q: entropy(p, q, axis=1)),
        ("reverse", lambda p, q: entropy(q, p, axis=1)),
        ("symmetric", lambda p, q: (entropy(p, q, axis=1) + entropy(q, p, axis=1)) / 2),
        ("js", lambda p, q: jensenshannon(p, q, axis=1) ** 2),
        ("directional", lambda p, q: np.where(OTHER_LEADS, entropy(q, p, axis=1), entropy(p, q, axis=1))),
    ],
)
def test_divergences_match_scipy(divergence, reference):
    p, q = (view.detach() for view in make_log_probs())
    loss = ConsistencyKL(divergence=divergence)
    np.testing.assert_allclose(loss(p, TARGETS, q, OTHER_LEADS), reference(p.exp().numpy(), q.exp().numpy()), rtol=1e-9)
    np.testing.assert_allclose(loss(p, TARGETS, p, OTHER_LEADS), 0, atol=1e-12)


def test_directional_kl_has_gradient_only_for_student():
    p, q = make_log_probs()
    ConsistencyKL(divergence="directional")(p, TARGETS, q, OTHER_LEADS).sum().backward()
    assert p.grad.any(1).tolist() == OTHER_LEADS.tolist()
    assert q.grad.any(1).tolist() == (~OTHER_LEADS).tolist()


def test_spec_round_trip_rebuilds_loss():
    spec = copy.deepcopy(ConsistencyKL(3.0, divergence="js")).to_spec()
    assert spec == {"class_path": "inrole.losses.ConsistencyKL", "init_args": {"weight": 3.0, "divergence": "js"}}
    rebuilt = TokenLoss.from_spec(spec)
    assert (type(rebuilt), rebuilt.weight, rebuilt.divergence) == (ConsistencyKL, 3.0, "js")
    assert type(TokenLoss.from_spec("ReplyNLL")) is ReplyNLL


def test_unknown_loss_or_divergence_is_rejected():
    with pytest.raises(ValueError, match="Import its module first"):
        TokenLoss.from_spec({"class_path": "pathlib.Path", "init_args": {}})
    with pytest.raises(ValueError, match="divergence must be one of"):
        ConsistencyKL(divergence="sideways")


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_nll_of_logits_equals_cross_entropy_with_ignored_targets(smoothing):
    logits = torch.randn(2, 5, 11, generator=torch.Generator().manual_seed(0), requires_grad=True)
    targets = torch.tensor([[1, -100, 3, 0, 10], [-100, -100, 2, 2, 7]])
    actual = ReplyNLL(smoothing=smoothing)(logits, targets)
    expected = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none", label_smoothing=smoothing)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(values.sum(), logits) for values in (actual, expected)))


def test_kl_of_logits_matches_torch_kl_div():
    logits, other = torch.randn(2, 3, 11, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.kl_div(other.log_softmax(-1), logits.softmax(-1), reduction="none").sum(-1)
    actual = ConsistencyKL(divergence="forward")(logits, torch.tensor([4, -100, 0]), other)
    torch.testing.assert_close(actual, expected * torch.tensor([1, 0, 1]))
