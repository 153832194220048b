"""Cached scores, matched entropy, blocked statistics and the frozen head, on maps whose answer is known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tfmcert
from tfmcert.derivatives.products import Derivatives
from tfmcert.errors import AssumptionError
from tfmcert.models.model import replay_of
from tfmcert_controls.networks import AttentionRegressor
from tfmcert_controls.wirings import WIRINGS
from tfmcert_suites.paper import descriptors
from tfmcert_suites.paper.entropy import entropy, match_entropy
from tfmcert_suites.paper.interventions import blocking_statistics, cache_scores, replaying
from tfmcert_suites.paper.patching import patch_scores
from tfmcert_suites.paper.readout import before_the_head


def wired(name, rows, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network, X = WIRINGS[name]().double().requires_grad_(False), torch.rand(1, rows + 3, 2).double()
    return lambda labels: network(X, labels[None])[0]


def squared_error(predictions):
    return float(np.mean(predictions**2))


@pytest.mark.parametrize("model", ["tabicl-v2", "tabpfn-v3", "tabpfn-v2.6", "tabfm", "tabdpt-v1.2"])
def test_same_label_replay_changes_nothing_and_zero_label_scores_do(task, model):
    g = tfmcert.label_map(model, *task, weights="miniature")
    found = patch_scores(g, g.labels, squared_error)
    assert found.replay_shift < 1e-4
    assert found.shift > 1e-2


def test_scores_that_ignore_the_labels_cannot_be_patched(y):
    found = patch_scores(wired("score-blocked", len(y)), y, squared_error)
    assert max(found.shift, found.permuted_shift, found.largest_single_shift) < 1e-12
    assert (found.nmse_ratio, found.permutation_response) == pytest.approx((1, 1))
    assert len(found.single_shifts) == 6


def test_interpolated_scores_are_those_of_scaled_labels(y):
    """The control's scores are linear in the labels."""
    g = AttentionRegressor(len(y), queries=3)
    native, found = g(y), patch_scores(g, y, squared_error)
    for fraction, shift in zip((0.25, 0.5, 0.75, 1.0), found.interpolation, strict=True):
        keys = g.features[0, 0].double() + (1 - fraction) * y[:, None] * g.label_key.double()
        expected = (g.queries[0, 0].double() @ keys.T / 2).softmax(-1) @ y
        assert shift == pytest.approx(float((expected - native).square().mean().sqrt() / native.std(correction=0)))


def test_the_blocked_hessian_is_the_curvature_of_the_replay(y):
    g, step = wired("token", len(y)), 1e-3
    frozen, blocked = replaying(g, cache_scores(g, y)), tfmcert.hessian(g, y, block_scores=True)
    u, v = torch.randn(2, len(y), generator=torch.Generator().manual_seed(1)).double() * step
    curvature = (frozen(y + u + v) - frozen(y + u - v) - frozen(y - u + v) + frozen(y - u - v)) / 4
    torch.testing.assert_close(curvature, blocked @ u @ v, rtol=1e-3, atol=0)
    assert not torch.allclose(curvature, tfmcert.hessian(g, y) @ u @ v, rtol=1e-2, atol=0)


@pytest.mark.parametrize(
    ("g", "cause"),
    [(lambda y: y.sin()[:2], "makes no call"), (lambda y: y.outer(y).softmax(-1)[:2] @ y, "escaped interception")],
)
def test_a_patch_refuses_attention_that_it_cannot_reach(y, g, cause):
    with pytest.raises(AssumptionError, match=cause):
        patch_scores(g, y, squared_error)


def test_matching_entropy_recovers_a_known_gain(y):
    reference, g = AttentionRegressor(len(y)), AttentionRegressor(len(y))
    reference.queries *= 3
    matched, found = match_entropy(g, y, reference)
    assert found.largest_gain == pytest.approx(3, rel=2e-3)
    torch.testing.assert_close(
        tfmcert.hessian(matched, y, "one-pass"), tfmcert.hessian(reference, y), rtol=0, atol=0.02
    )


def test_every_call_of_a_deep_network_is_matched(task):
    copy, trained = (tfmcert.label_map("tabicl-v2", *task, weights=w) for w in ("random-miniature", "miniature"))
    matched, found = match_entropy(copy, copy.labels, trained)
    reached, wanted = ([entropy(scores) for scores in cache_scores(g, copy.labels)] for g in (matched, trained))
    assert reached == pytest.approx(wanted, abs=0.01)
    assert found.largest_gap < 0.01 < abs(found.before - found.target)


def test_entropy_is_not_matched_across_sizes(y):
    with pytest.raises(tfmcert.InputError, match="one size"):
        match_entropy(wired("token", len(y)), y, AttentionRegressor(len(y)))


def test_a_frozen_head_leaves_affine_logits_with_no_curvature(y):
    weights = torch.randn(2, 5, len(y), generator=torch.Generator().manual_seed(0)).double() / 4

    def head(logits):
        return logits.softmax(-1) @ torch.arange(5.0).double()

    whole, before = (lambda v: head(weights @ v)), before_the_head(lambda v: weights @ v, head, y)
    assert (tfmcert.certify(whole, y).verdict, tfmcert.certify(before, y).verdict) == ("joint", "none-found")
    torch.testing.assert_close(Derivatives(before, y).gradients, Derivatives(whole, y).gradients)


@pytest.mark.parametrize("model", ["tabpfn-v3", "tabdpt-v1.2"])
def test_an_adapters_head_and_logits_make_its_prediction(task, model):
    g = tfmcert.label_map(model, *task, weights="miniature")
    replay = replay_of(g)
    torch.testing.assert_close(replay.head(replay.logits(g.labels)), g(g.labels))


def test_blocked_statistics_keep_the_predictions_and_make_layer_norm_linear(y):
    gain, bias = torch.linspace(1, 2, len(y)).double(), torch.ones_like(y)

    def g(labels):
        return F.layer_norm(labels + gain, [len(y)], gain, bias)[:2]

    torch.testing.assert_close(blocking_statistics(g)(y), g(y))
    found = descriptors.paths([(g, y)])
    assert (found.drop_statistics, found.drop_scores, found.drop_both) == pytest.approx((1, 0, 1))


def test_the_fall_of_the_curvature_is_not_its_part_through_the_scores(y):
    """The added term opposes the attention's curvature, so the part through the scores is larger than the whole."""
    attention = AttentionRegressor(len(y), queries=1)
    (hessian,) = tfmcert.hessian(attention, y)
    found = descriptors.paths([(lambda v: attention(v) - v @ hessian @ v / 8, y)])
    assert (found.through_scores, found.drop_curvature) == pytest.approx((4 / 3, 2 / 3))


def test_descriptors_of_a_quadratic_form(y):
    coupling = torch.eye(len(y)).double()
    coupling[0, 1] = coupling[1, 0] = 2
    found = descriptors.describe([(lambda v: v @ coupling @ v / 2, y)])
    assert found.off_diagonal_ratio == pytest.approx((8 / (8 + len(y))) ** 0.5)


@pytest.mark.parametrize(
    ("wiring", "parameters", "verdict", "scores_matter"),
    [
        ("token", 100_865, "joint", True),
        ("value-only", 100_865, "joint", True),
        ("no-layernorm", 100_097, "joint", True),
        ("score-blocked", 175_937, "joint", False),
        ("slim", 107_825, "joint", False),
        ("label-linear", 125_441, "none-found", False),
    ],
)
def test_the_wirings(y, wiring, parameters, verdict, scores_matter):
    """The paper counts 100,865 parameters for token injection and 175,937 for the score-blocked model."""
    assert sum(parameter.numel() for parameter in WIRINGS[wiring]().parameters()) == parameters
    found = tfmcert.certify(wired(wiring, len(y)), y, attention=True)
    assert found.verdict == verdict
    assert (abs(found.attention.x_sep_drop) > 1e-9) == scores_matter
