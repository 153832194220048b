import numpy as np
import pytest
import torch

import tfmcert
from tfmcert.geometry.manifold import TangentSpace
from tfmcert_controls import affine, coupled
from tfmcert_controls.networks import AttentionRegressor
from tfmcert_suites.paper.pairwise import pairwise
from tfmcert_suites.paper.probing import null_bias, probe
from tfmcert_suites.paper.second_differences import second_differences


def test_probes_estimate_the_exact_figures(y):
    attention, rest = AttentionRegressor(len(y)), coupled(y).extended(0.1)

    def g(labels):
        return attention(labels) + 0.3 * rest(labels)

    found, exact = probe(g, y, 1024), tfmcert.certify(g, y, attention=True)
    assert 0.1 < exact.attention.a_t_drop < 0.9
    assert found.a_t_drop_low < found.a_t_drop < found.a_t_drop_high < found.a_t_drop_low + 0.05
    assert found.a_t_drop == pytest.approx(exact.attention.a_t_drop, abs=0.03)
    assert found.a_t_share == pytest.approx(exact.a_t_share, abs=0.03)
    assert found.a_t_over_gradient == pytest.approx(exact.a_t_over_gradient, rel=0.05)
    ratios = [query.tangent_norm * query.a_t_over_gradient / query.a_t for query in exact.queries]
    assert found.r_t == pytest.approx(np.mean(ratios), rel=0.05)


@pytest.mark.parametrize(("attending", "drop"), [(True, 1), (False, 0)])
def test_paired_probes_give_a_whole_or_absent_drop_exactly(y, attending, drop):
    found = probe(AttentionRegressor(len(y)) if attending else coupled(y), y, 16)
    assert (found.a_t_drop, found.a_t_drop_low, found.a_t_drop_high, found.tangent_drop) == pytest.approx([drop] * 4)


def test_the_null_bias_is_that_of_the_affine_control(y):
    control, seeds = affine(y).extended(1.0), range(12)
    simulated = null_bias(TangentSpace(y), 16, np.random.default_rng(0))
    found = [probe(control, y, 16, seed) for seed in seeds]
    assert 0 < np.mean([one.clamped for one in found]) < 1
    assert np.mean([one.a_t_share**0.5 for one in found]) == pytest.approx(simulated.mean(), abs=simulated.std())


def test_the_projected_drop_is_that_of_a_run_with_four_queries(y):
    attention, rest = AttentionRegressor(len(y), queries=6), coupled(y)
    six, four = (probe(lambda v, count=count: attention(v)[:count] + rest(v), y, 16) for count in (6, 4))
    assert six.projected_drop == pytest.approx(four.tangent_drop)
    assert six.tangent_drop != pytest.approx(four.tangent_drop)


def test_bumps_to_pairs_answer_the_separable_control_too(y):
    found = pairwise(affine(y).extended(5.0), y)
    assert found.response == pytest.approx(found.affine)
    assert found.affine < found.separable


def test_second_differences_converge_as_the_square_of_the_step(y):
    """Without the term for staying on the sphere, the extension's curvature would not cancel."""
    found = second_differences(coupled(y).extended(10.0), y)
    assert found.error == found.error_middle < 0.01
    assert (found.error_middle / found.error_short, found.error_long / found.error_middle) == pytest.approx(
        (4, 4), 0.05
    )


def test_second_differences_see_curvature_that_autograd_misses(y):
    control = coupled(y)
    found = second_differences(lambda v: control(v) + control(v).detach() + 0 * torch.sum(v), y)
    assert found.error == pytest.approx(1, abs=0.01)
