import numpy as np
import pytest

import tfmcert
from tfmcert.certification.first_order import first_order
from tfmcert.geometry.manifold import TangentSpace
from tfmcert.geometry.sketch import tangent_probes
from tfmcert_controls import affine, coupled
from tfmcert_suites.paper.probing import probe_estimate


def test_first_order_statistics_ignore_the_trap(y):
    generator = np.random.default_rng(0)
    points = np.array([y.numpy(), *(generator.permutation(y.numpy()) for _ in range(6))])
    weights = generator.normal(size=len(y))
    trapped = first_order(points, weights + 3 * points + 2)
    naive = np.mean(np.linalg.norm(3 * (points[1:] - points[0]), axis=1)) / np.linalg.norm(weights + 3 * points[0] + 2)
    assert trapped.delta_perm == pytest.approx(naive)
    assert max(trapped.delta_perm_perp, trapped.ls) < 1e-13

    gradients = weights * points**2
    projectors = np.vstack([TangentSpace(point).projector() for point in points])
    observed = np.concatenate([TangentSpace(point).project(a) for point, a in zip(points, gradients, strict=True)])
    misfit = projectors @ np.linalg.lstsq(projectors, observed)[0] - observed
    assert first_order(points, gradients).ls == pytest.approx(np.linalg.norm(misfit) / np.linalg.norm(observed))


@pytest.mark.parametrize("make", [affine, coupled])
def test_the_probe_estimate_is_unbiased_and_clamped(y, make):
    space, H, generator = TangentSpace(y), make(y).extended(0.3).hessian().numpy(), np.random.default_rng(0)
    draws = [tangent_probes(space, 8, generator) for _ in range(2000)]
    estimates = [probe_estimate(space, probes, H @ probes) for probes in draws]
    squares = np.array([estimate.a_t_squared for estimate in estimates])
    assert abs(squares.mean() - tfmcert.certificates(H, y).a_t ** 2) < 4 * squares.std() / len(squares) ** 0.5
    assert all(0 <= estimate.a_t <= estimate.tangent_norm for estimate in estimates)


def test_the_corrected_permutation_statistic_leaves_out_both_normals():
    points = np.array([[1.0, -1, 0, 0, 0, 0], [0, 0, 1, -1, 0, 0], [1, -1, 0, 0, 0, 0]])
    free, normal = np.array([0.0, 0, 0, 0, 1, -1]), 1 + points[0]
    gradients = np.array([2 * free + normal, 5 * free + 3 * points[1], 2 * free])
    assert first_order(points, gradients).delta_perm_perp == pytest.approx((3 / 2 + 0) / 2)


def test_the_probe_estimate_by_hand():
    space = TangentSpace([1.0, -1, 0, 0, 0, 0])
    probes = np.array([[0.0, 0, 1, -1, 0, 0], [0, 0, 0, 0, 1, -1]]).T
    found = probe_estimate(space, probes, probes * [1, 3] + 5)
    assert (found.tangent_norm, found.a_t, found.a_t_squared) == pytest.approx((10**0.5, 7**0.5, 10 - 2 * 6 / 4))
    assert probe_estimate(space, probes, probes * [1, -3]).a_t == pytest.approx(10**0.5)
    assert probe_estimate(space, probes, probes * [0.01, 0.03]).a_t == pytest.approx(7**0.5 / 100)
    with pytest.raises(tfmcert.InputError, match="at least 2"):
        probe_estimate(space, probes[:, :1], probes[:, :1])
