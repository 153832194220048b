"""Grids, runs and baselines of a release still open, and unchanged models still pass against them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import HuberRegressor

import tfmcert
from tfmcert.assertions import Assertions
from tfmcert.gate.first_layer import locate
from tfmcert.grid.reading import read_grid
from tfmcert.measure.record import Record
from tfmcert.store import files
from tfmcert.store.baselines import Baseline
from tfmcert.store.folder import Manifest, read_run
from tfmcert_controls import coupled, standardized

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")
CONTRACTS = FORMAT_1.with_name("format-2-contracts")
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


@pytest.mark.parametrize("stored", [FORMAT_2, CONTRACTS], ids=lambda folder: folder.name)
def test_format_2_opens_whole_and_an_unchanged_model_passes_against_it(cli, tmp_path, stored):
    documents = [(stored / "baseline.json", Baseline), (stored / "run/run.json", Manifest)]
    for path, kind in documents + [(path, Record) for path in stored.glob("run/records/*")]:
        assert files.read(path, kind).model_dump(mode="json", exclude_unset=True) == json.loads(path.read_text())
    assert cli("run", stored / "grid.toml", "--out", tmp_path).code == 0
    for run, baseline in (stored / "run", "baseline.json"), (tmp_path, "baseline.json"), (tmp_path, "run"):
        gated = cli("gate", run, "--baseline", stored / baseline)
        assert gated.code == 0, gated.out
    assert cli("report", stored / "run", tmp_path).code == 0
    then, now = (read_run(run)[0].records[0].result for run in (stored / "run", tmp_path))
    if stored == FORMAT_2:  # A ridge has no layers.
        assert locate(then, now).place is None


def test_a_changed_model_fails_against_the_contracts_of_format_2(cli, tmp_path):
    changes = "--set estimator.alpha=50 --set only_contracts=tables/plain"
    cli("run", CONTRACTS / "grid.toml", "--out", tmp_path, changes)
    *_, contracts = cli("gate --json", tmp_path, "--baseline", CONTRACTS / "baseline.json").json["settings"]
    assert [(c["key"], c["change"]) for c in contracts["checks"] if not c["passed"]] == [
        ("contracts.tables/plain", "moved")
    ]
