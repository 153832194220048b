import numpy as np
import pytest
import torch

import tfmcert
from tfmcert.geometry.certificates import Corrections
from tfmcert.geometry.manifold import TangentSpace
from tfmcert.geometry.sketch import MIN_PRODUCTS, Seen, rademacher, sketch
from tfmcert.geometry.sketch import estimate as _estimate
from tfmcert.verdict import share_interval
from tfmcert_controls import coupled, separable, standardized


def sketched(H, y, budget=16, enough=None):
    """Also the columns that it asked for, block by block."""
    asked = []

    def multiply(columns):
        asked.append(columns)
        return H @ columns

    return sketch(Corrections(y), multiply, budget, np.random.default_rng(0), enough), asked


def misfit(target, basis):
    columns = np.array([matrix.ravel() for matrix in basis]).T
    return np.linalg.norm(columns @ np.linalg.lstsq(columns, target.ravel())[0] - target.ravel())


def test_the_bounds_are_least_squares_on_what_the_directions_see(y):
    H, P = coupled(y).extended(1.0).hessian().numpy(), TangentSpace(y).projector()
    result, asked = sketched(H, y)
    V = result.seen.directions
    assert [block.shape[1] for block in asked] == [4, 2, 2, 8]
    assert (result.products, V.shape[1]) == (16, 16)
    assert np.allclose(V.T @ P @ V, np.eye(16))
    assert np.allclose(result.seen.products, H @ V)

    def seen(E):
        return P @ E @ P - (P - V @ V.T) @ E @ (P - V @ V.T)

    assert result.seen.a_t_lower == pytest.approx(misfit(seen(H), [seen(np.eye(len(y)))]))
    assert result.seen.x_sep_lower == pytest.approx(misfit(seen(H), [seen(np.diag(row)) for row in np.eye(len(y))]))


def test_it_stops_at_the_first_block_that_is_enough(y):
    result, asked = sketched(coupled(y).hessian().numpy(), y, enough=lambda seen: seen.directions.shape[1] > 4)
    assert (result.products, len(asked), result.estimate) == (6, 2, None)


def test_the_directions_beat_random_ones_under_a_large_diagonal():
    y, coupling, diagonal = np.random.default_rng(0).normal(size=(3, 96))
    H = np.outer(coupling, coupling) + np.diag(100 * diagonal)
    result, exact = sketched(H, y)[0], tfmcert.certificates(H, y)
    space = result.seen.space
    V = np.linalg.qr(space.project(np.random.default_rng(1).normal(size=(96, 16))))[0]
    assert 0 <= exact.x_sep - result.seen.x_sep_lower < (exact.x_sep - Seen(space, V, H @ V).x_sep_lower) / 4
    assert result.estimate.x_sep == pytest.approx(exact.x_sep, rel=0.01)


@pytest.mark.parametrize("factor", [0, 1e-200, 1e200])
def test_a_sketch_does_not_depend_on_units(y, factor):
    H = coupled(y).hessian().numpy()
    found, plain = sketched(factor * H, y)[0].estimate, sketched(H, y)[0].estimate
    assert found.x_sep == pytest.approx(factor * plain.x_sep, rel=1e-9, abs=0)
    assert found.x_sep_share_error == pytest.approx(plain.x_sep_share_error if factor else 0)


def test_a_separable_map_is_estimated_exactly(y):
    H = separable(y).extended(1.0).hessian().numpy()
    found, exact = sketched(H, y)[0].estimate, tfmcert.certificates(H, y)
    assert (found.tangent_norm, found.a_t) == pytest.approx((exact.tangent_norm, exact.a_t))
    assert found.x_sep < 1e-6 * exact.a_t


def test_the_estimates_are_unbiased_and_their_errors_are_their_spread():
    generator = np.random.default_rng(0)
    y, noise = generator.normal(size=48), generator.normal(size=(48, 48))
    H = (noise + noise.T) / 10 + np.diag(1 + generator.normal(size=48))  # no low rank for the directions to find
    exact, corrections = tfmcert.certificates(H, y), Corrections(y)
    found = [sketch(corrections, H.__matmul__, 16, generator).estimate for _ in range(100)]
    squares = np.array([(e.tangent_norm, e.a_t, e.x_sep) for e in found]) ** 2
    bias = squares.mean(0) - np.square([exact.tangent_norm, exact.a_t, exact.x_sep])
    assert np.all(np.abs(bias) < 4 * squares.std(0) / 10)
    stated = np.sqrt(np.square([(e.a_t_share_error, e.x_sep_share_error) for e in found]).mean(0))
    assert stated == pytest.approx((squares[:, 1:] / squares[:, :2]).std(0), rel=0.35)


@pytest.mark.parametrize("budget", [MIN_PRODUCTS, 32])
def test_the_sketch_is_unbiased_and_its_interval_covers(budget):
    y = standardized(torch.randn(64, generator=torch.Generator().manual_seed(1)))
    H, corrections = coupled(y).hessian().numpy(), Corrections(y)
    estimates = [sketch(corrections, H.__matmul__, budget, np.random.default_rng(s)).estimate for s in range(150)]
    share = tfmcert.certificates(H, y).x_sep_share
    errors = np.array([(e.x_sep / e.a_t) ** 2 for e in estimates]) - share
    assert abs(errors.mean()) < 4 * errors.std() / 150**0.5
    low, high = np.transpose(
        [share_interval((e.x_sep / e.a_t) ** 2, e.x_sep_share_error, e.freedom) for e in estimates]
    )
    assert np.mean((low <= share) & (share <= high)) >= 0.9
    assert np.median([e.x_sep_share_error for e in estimates]) < 2 * errors.std()


def test_a_finished_sketch_is_refined_by_halving_what_is_left():
    y = standardized(torch.randn(64, generator=torch.Generator().manual_seed(1)))
    H = coupled(y).hessian().numpy()
    first = sketched(H, y)[0]
    second = sketch(Corrections(y), H.__matmul__, 32, np.random.default_rng(1), start=first)
    assert (second.products, second.seen.directions.shape[1], second.estimate.freedom) == (32, 32, 7)
    assert first.seen.x_sep_lower < second.seen.x_sep_lower <= tfmcert.certificates(H, y).x_sep


@pytest.mark.parametrize("spare", [0, 10])
def test_a_sketch_with_a_product_per_direction_is_exact(y, spare):
    H = coupled(y).extended(1.0).hessian().numpy()
    result, exact = sketched(H, y, budget=len(y) - 2 + spare)[0], tfmcert.certificates(H, y)
    assert result.products == len(y) - 2
    found = result.estimate
    assert (found.x_sep, found.a_t, found.tangent_norm) == pytest.approx((exact.x_sep, exact.a_t, exact.tangent_norm))
    assert found.a_t_share_error == found.x_sep_share_error == 0


@pytest.mark.parametrize("budget", [MIN_PRODUCTS, 10, 11, 15])
def test_half_of_any_budget_goes_to_probes(y, budget):
    asked = [block.shape[1] for block in sketched(coupled(y).hessian().numpy(), y, budget)[1]]
    assert (sum(asked[:-1]), sum(asked)) == (budget // 2, budget)


def test_the_errors_are_those_of_leaving_out_each_probe_in_turn():
    generator = np.random.default_rng(0)
    y, noise, signs = generator.normal(size=48), generator.normal(size=(48, 48)), rademacher(48, 5, generator)
    H = (noise + noise.T) / 10 + np.diag(1 + generator.normal(size=48))
    seen = sketched(H, y, enough=lambda seen: True)[0].seen

    def estimate(signs):
        return _estimate(Corrections(y), seen, signs, H @ seen.unseen(signs))

    left_out = [estimate(np.delete(signs, probe, axis=1)) for probe in range(5)]
    shares = np.square([(e.a_t / e.tangent_norm, e.x_sep / e.a_t) for e in left_out])
    found = estimate(signs)
    assert (found.a_t_share_error, found.x_sep_share_error) == pytest.approx(np.sqrt(4 * shares.var(0)))
