"""The statistics of the joint residual, on maps whose computation is known."""

from dataclasses import asdict

import numpy as np
import pytest
import torch

from tfmcert.errors import AssumptionError
from tfmcert.geometry.residual import Residuals
from tfmcert.measure.measurements.computation import control_residuals, plain_residuals
from tfmcert_controls import coupled, separable
from tfmcert_controls.computations import COMPUTATIONS


def test_they_ignore_separable_terms_and_what_lies_off_the_manifold(y):
    def pair(make):
        return lambda labels: torch.stack([make(seed)(labels) for seed in range(2)])

    def joint(labels):
        return pair(lambda seed: coupled(y, seed))(labels)

    plain, extended = plain_residuals(joint, y), plain_residuals(pair(lambda s: coupled(y, s).extended(5.0, s)), y)
    assert asdict(extended.shape()) == pytest.approx(asdict(plain.shape()))
    added = plain_residuals(lambda labels: joint(labels) + separable(y, 7)(labels), y)
    np.testing.assert_allclose(added.matrices, plain.matrices, atol=1e-9)


def test_a_planted_pair_of_rows_is_found(y):
    residuals = plain_residuals(lambda labels: torch.stack([labels[3] * labels[11]] * 2) + 9 * labels[[3, 11]].sum(), y)
    assert {(row.row, row.partner) for row in residuals.busiest_rows(2)} == {(3, 11), (11, 3)}
    shape = residuals.shape()
    assert shape.rank == 2
    assert shape.locality > 0.8


def test_each_statistic_orders_the_controls(task):
    shapes = {
        kind: [asdict(control_residuals(kind, *task, seed).shape()) for seed in range(5)] for kind in COMPUTATIONS
    }
    inference, local, mixed, link = (
        {name: np.median([shape[name] for shape in drawn]) for name in drawn[0]} for drawn in shapes.values()
    )
    assert link["link"] == pytest.approx(1)
    assert inference["link"] < 0.1
    assert inference["rank"] > 2 * local["rank"]
    assert local["locality"] > 0.6 > max(inference["locality"], mixed["locality"])


def test_no_curvature_has_no_shape(y):
    with pytest.raises(AssumptionError, match="no query"):
        Residuals(np.zeros((2, 24, 24)), np.ones((2, 24)), y)
