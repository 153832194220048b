"""Grids, runs and baselines of a release still open, and unchanged models still pass against them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import HuberRegressor

import tfmcert
from tfmcert.assertions import Assertions
from tfmcert.grid.reading import read_grid
from tfmcert_controls import coupled, standardized

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
X, y = np.sin(np.arange(54.0).reshape(18, 3) ** 2), standardized(torch.arange(16.0, dtype=torch.float64) ** 2)
SUBJECTS = {
    "model": lambda: (tfmcert.label_map("tabicl-v2", X[2:], y.numpy(), X[:2], weights="miniature"),),
    "map": lambda: (lambda labels: (labels.cumsum(0)[[3, 9]] / 4).tanh(), y),
    "estimator": lambda: (HuberRegressor(max_iter=1000, tol=1e-9), X[2:], y.numpy(), X[:2]),
}


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_plugin_baseline_of_format_1_still_decides(name):
    Assertions(FORMAT_1 / "plugin" / "test", update=False).assert_matches_baseline(*SUBJECTS[name](), name=name)
    with pytest.raises(AssertionError, match=r"drift in|cannot be compared"):
        Assertions(FORMAT_1 / "plugin" / "test", update=False).assert_matches_baseline(coupled(y), y, name=name)


def test_every_grid_key_keeps_its_meaning():
    def holds(now, then):
        return all(holds(now[key], then[key]) for key in then) if isinstance(then, dict) else now == then

    released = json.loads((FORMAT_1 / "every-key.json").read_text())
    for setting, stored in zip(read_grid(FORMAT_1 / "every-key.toml"), released, strict=True):
        assert holds(setting.model_dump(mode="json"), stored), setting.name
