from dataclasses import astuple

import numpy as np
import pytest

from tfmcert.geometry.certificates import Corrections
from tfmcert.geometry.residual import attention_effect, residual_weights

# With two groups of equal labels, these three have norm one and are orthogonal.
CORRECTIONS = Corrections([1.0, 1, 1, -1, -1, -1])
P = CORRECTIONS.space.projector()
COUPLING = np.outer([1.0, -1, 0, 0, 0, 0], [0, 0, 0, 1, -1, 0])
JOINT, SEPARABLE, ISOTROPIC = (COUPLING + COUPLING.T) / 8**0.5, P @ np.diag([1.0, 1, 1, -1, -1, -1]) @ P / 2, P / 2
FULL = 3 * JOINT + 4 * SEPARABLE + 12 * ISOTROPIC


def effect(hessians, blocked, floor=1e-9):
    return astuple(attention_effect(CORRECTIONS, np.array(hessians), np.array(blocked), np.full(len(hessians), floor)))


def test_planted_drops_are_recovered():
    past, through = np.array([1, 2, 2]), np.array([2, 2, 10])
    length = np.linalg.norm(through)
    expected = 1 - 5**0.5 / 5, 2 / 3, length / 13, 3 / 13, past @ through / 3 / length
    assert effect([FULL], [JOINT + 2 * SEPARABLE + 2 * ISOTROPIC]) == pytest.approx(expected)


def test_the_effect_is_a_mean_over_queries():
    assert effect([FULL], [0 * FULL]) == pytest.approx((1, 1, 1, 0, 0))
    assert effect([FULL], [FULL]) == pytest.approx((0, 0, 0, 1, 0))
    assert effect([FULL, FULL], [0 * FULL, FULL]) == pytest.approx((0.5, 0.5, 0.5, 0.5, 0))


def test_what_is_under_the_floor_cannot_drop():
    assert effect([FULL], [FULL / 5], floor=4) == pytest.approx((0.8, 0, 0.8, 0.2, 0))


def test_shares_of_the_residual_sum_to_one_over_the_joint_queries():
    first = np.array([2 * JOINT + SEPARABLE, -JOINT, JOINT])
    second = np.array([6 * JOINT, 5 * JOINT + ISOTROPIC, SEPARABLE])
    weights = residual_weights(CORRECTIONS, first + second, np.full(3, 1.5))
    assert (np.vdot(weights, first), np.vdot(weights, second)) == pytest.approx((0, 1))
    assert np.vdot(weights[0], first[0]) == pytest.approx(2 / 8 / 2)
    assert not weights[2].any()
