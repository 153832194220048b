import numpy as np
import pytest
import torch

import tfmcert
from tfmcert.geometry.certificates import norm, ratio, share
from tfmcert.geometry.manifold import TangentSpace, standardize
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


def test_an_offset_costs_no_digits():
    y = np.arange(12.0) ** 2
    assert np.array_equal(standardize(y + 2.0**50), standardize(y))


def test_a_hessian_near_the_largest_float_does_not_overflow():
    y, H = np.arange(12.0) ** 2, np.zeros((12, 12))
    H[0, 1] = H[1, 0] = 1
    assert tfmcert.certificates(H * 1e308, y).x_sep / 1e308 == pytest.approx(tfmcert.certificates(H, y).x_sep)


@pytest.mark.parametrize(
    ("H", "y", "cause"),
    [
        (np.eye(3), np.full(3, 5000, dtype=np.float32), "no label variance"),
        (np.eye(2), [1, -1], "at least 3"),
        (np.eye(4), [1, 0, -1], "shape"),
        (np.full((3, 3), np.nan), [1, 0, -1], "finite"),
        (np.eye(3), [1, np.inf, np.nan], "finite; 2 values"),
        (np.eye(3), ["a", "b", "c"], "numeric"),
    ],
)
def test_bad_input(H, y, cause):
    with pytest.raises(tfmcert.InputError, match=cause):
        tfmcert.certificates(H, y)


def test_only_the_symmetric_part_counts(y):
    H, skew = coupled(y).hessian().numpy(), np.triu(np.ones((len(y), len(y))))
    assert tfmcert.certificates(H + skew - skew.T, y).x_sep == pytest.approx(tfmcert.certificates(H, y).x_sep)


@pytest.mark.parametrize("gap", [0, 1e-9, 1e-7, 1e-5, 1e-3])
def test_a_lone_outlier_does_not_make_a_separable_map_joint(gap):
    y = np.append(gap * np.arange(11.0), 1)
    assert tfmcert.certificates(np.diag(np.arange(12.0) ** 2), y).x_sep < 1e-12


def test_nothing_is_divided_by_zero():
    found = tfmcert.certificates(np.zeros((3, 3)), [1, 0, -1], np.zeros(3))
    assert set(vars(found).values()) == {0}
    assert (norm(np.zeros(0)), ratio(1, 0), ratio(1, 0.5)) == (0, 0, 2)
    assert (share(1, 0, 0), share(1, 2, 1), share(0.1, 0.2, 0), share(2, 1, 0)) == (0, 0, 0.25, 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_share_is_resolved_as_far_as_the_hessians_format_allows(dtype):
    y, H = [1.0, 1, 1, -1, -1, -1], torch.eye(6, dtype=dtype)
    floor = (512 if dtype == torch.float64 else 4) * torch.finfo(dtype).eps * 6**0.5
    coupling = torch.outer(torch.tensor([1.0, -1, 0, 0, 0, 0]), torch.tensor([0.0, 0, 0, 1, -1, 0])).to(dtype)
    joint = floor * (coupling + coupling.T) / 8**0.5
    assert tfmcert.certificates(H + 0.9 * joint, y).x_sep_share == 0
    assert tfmcert.certificates(H + 1.1 * joint, y).x_sep_share > 0.9


def test_a_gradient_must_match_the_hessian():
    with pytest.raises(tfmcert.InputError, match=r"must have shape \(2, 3\), not \(3,\)"):
        tfmcert.certificates(np.ones((2, 3, 3)), [1, 0, -1], np.ones(3))
    with pytest.raises(tfmcert.InputError, match=r"not \(0, 3, 3\)"):
        tfmcert.certificates(np.ones((0, 3, 3)), [1, 0, -1])
