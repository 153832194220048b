import numpy as np
import pytest
import torch

import tfmcert
from tfmcert.geometry.certificates import Corrections
from tfmcert.geometry.first_order import first_order
from tfmcert.geometry.manifold import TangentSpace
from tfmcert.geometry.probes import probe_estimate, tangent_probes
from tfmcert.geometry.sketch import sketch
from tfmcert.verdict import COVERAGE_FACTOR
from tfmcert_controls import affine, coupled, separable, standardized


def test_planted_parts_are_recovered():
    # With two groups of equal labels, a coupling between the groups is orthogonal to everything separable.
    y = np.array([1.0, 1, 1, -1, -1, -1])
    u, v = np.array([[1.0, -1, 0, 0, 0, 0], [0, 0, 0, 1, -1, 0]]) / 2**0.5
    P = TangentSpace(y).projector()
    within = P @ np.diag([1.0, 1, 1, -1, -1, -1]) @ P / 2
    H = 3 * (np.outer(u, v) + np.outer(v, u)) / 2**0.5 + 4 * within + 6 * np.eye(6) + np.add.outer(u, u)
    found = tfmcert.certificates(H, y, gradient=2 * u + 7 * y)
    assert (found.x_sep, found.a_t, found.tangent_norm) == pytest.approx((3, 5, 13))
    assert (found.x_sep_share, found.a_t_share) == pytest.approx((9 / 25, 25 / 169))
    assert (found.x_sep_over_gradient, found.a_t_over_gradient) == pytest.approx((1.5, 2.5))


def test_a_stack_gives_one_entry_per_query(y):
    stack = torch.stack([coupled(y).hessian(), separable(y).hessian()]).requires_grad_()
    assert tfmcert.certificates(stack, y).x_sep_share.tolist() == [tfmcert.certificates(stack[0], y).x_sep_share, 0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_shares_of_rounding_error_are_zero(y, dtype):
    found = tfmcert.certificates(affine(y).extended(3.0).hessian().to(dtype), y)
    assert found.tangent_norm > 1
    assert (found.a_t_share, found.x_sep_share) == (0, 0)


@pytest.mark.parametrize(("factor", "offset"), [(1e-200, 0), (1e200, 0), (1, 2.0**30)])
def test_units_do_not_matter(factor, offset):
    y = np.arange(12.0) ** 2
    H = coupled(standardized(torch.tensor(y))).hessian().numpy()
    found, expected = tfmcert.certificates(H * factor, y * factor + offset), tfmcert.certificates(H, y)
    assert (found.x_sep / factor, found.x_sep_share) == pytest.approx((expected.x_sep, expected.x_sep_share))


@pytest.mark.parametrize(
    ("H", "y", "cause"),
    [
        (np.eye(3), np.full(3, 5000, dtype=np.float32), "no label variance"),
        (np.eye(2), [1, -1], "at least 3"),
        (np.eye(4), [1, 0, -1], "shape"),
        (np.full((3, 3), np.nan), [1, 0, -1], "finite"),
        (np.eye(3), [1, np.inf, -1], "finite"),
        (np.eye(3), ["a", "b", "c"], "numeric"),
    ],
)
def test_bad_input(H, y, cause):
    with pytest.raises(tfmcert.InputError, match=cause):
        tfmcert.certificates(H, y)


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


def test_the_sketch_is_unbiased_and_its_interval_covers():
    y = standardized(torch.randn(128, generator=torch.Generator().manual_seed(1)))
    H, corrections = coupled(y).hessian().numpy(), Corrections(y)
    estimates = [sketch(corrections, H.__matmul__, 32, np.random.default_rng(seed)).estimate for seed in range(100)]
    errors = np.array([(e.x_sep / e.a_t) ** 2 for e in estimates]) - tfmcert.certificates(H, y).x_sep_share
    assert abs(errors.mean()) < 4 * errors.std() / 10
    assert np.mean(np.abs(errors) <= [COVERAGE_FACTOR * e.x_sep_share_error for e in estimates]) >= 0.85
    assert np.median([e.x_sep_share_error for e in estimates]) < 2 * errors.std()


def test_a_sketch_with_a_product_per_direction_is_exact(y):
    H = coupled(y).extended(1.0).hessian().numpy()
    result, exact = sketch(Corrections(y), H.__matmul__, 32, np.random.default_rng(0)), tfmcert.certificates(H, y)
    assert result.products == len(y) - 2
    found = result.estimate
    assert (found.x_sep, found.a_t, found.tangent_norm) == pytest.approx((exact.x_sep, exact.a_t, exact.tangent_norm))
