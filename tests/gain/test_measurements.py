"""The gain and the computation through the command line, a grid, the gate and the report."""

import json

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import tfmcert
from tfmcert.gain.trial import draw_trial, family_named, joint_gain, replaying
from tfmcert.measure.measurements.computation import COMPUTATION
from tfmcert.measure.record import Result

GRID = """
models = ["gain_subject:make"]
datasets = ["diabetes"]
method = "none"
measurements = ["gain"]
contexts = 1
gain_families = "hidden-pair"
gain_tasks = 100
"""
SUBJECT = """
import os
from tfmcert.data.synthetic import Stream
from tfmcert.gain.trial import family_named
from tfmcert_controls.optimal import bayes, best_fixed_weights

FAMILY = family_named("hidden-pair")
WEIGHTS = best_fixed_weights(FAMILY)[0]

class make:
    def fit(self, X, y):
        self.y = y

    def predict(self, X):
        return self.y @ WEIGHTS if "FIXED" in os.environ else bayes(FAMILY, self.y[None], Stream(0))[0]
"""


def test_the_command_gives_what_the_function_does(cli):
    done = cli("gain sklearn.linear_model:Ridge --family hidden-pair --tasks 100 --seed 2 --json")
    (found,), direct = done.json["families"], joint_gain(Ridge(), tasks=100, seed=2)
    assert (done.code, done.json["needed"], found["family"]) == (0, False, "hidden-pair")
    assert [found["ratio"], *found["ratio_interval"]] == pytest.approx([direct.ratio, *direct.ratio_interval])


@pytest.mark.parametrize("model", ["tabicl-v2", "tabdpt-v1.2"])
def test_a_replayed_network_predicts_as_its_refitted_package_does(model):
    family = family_named("hidden-pair")
    X, X_query, (z,) = family.features[:64], family.features[64:], draw_trial(family, 0, 1).labels
    g = tfmcert.label_map(model, X, X[:, 0], X_query, weights="miniature")
    refitted = tfmcert.label_map(model, X, z, X_query, weights="miniature")
    expected = refitted.to_raw(refitted(refitted.labels))
    np.testing.assert_allclose(replaying(g, g.labels)(z), expected, atol=1e-4)


def test_the_gate_fails_a_model_that_loses_its_gain(cli, tmp_path, monkeypatch):
    (tmp_path / "gain_subject.py").write_text(SUBJECT)
    (grid := tmp_path / "grid.toml").write_text(GRID + "thresholds.at_least.gain_hidden_pair_needed = 1")
    monkeypatch.syspath_prepend(tmp_path)
    before, after = tmp_path / "before", tmp_path / "after"
    assert cli("run", grid, "--out", before).code == cli("gate", before).code == 0
    monkeypatch.setenv("FIXED", "1")
    assert cli("run", grid, "--out", after).code == 0
    (setting,) = cli("gate", after, "--baseline", before, "--json").json["settings"]
    failed = [check["key"] for check in setting["checks"] if not check["passed"]]
    assert (len(failed), "gain.hidden-pair" in failed) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tabicl-v2 --family hidden-par", "did you mean 'hidden-pair'"),
        ("tabicl-v2 --tasks 3", "100"),
        ("tabicl-v2 --target y", "--data"),
        ("sklearn.linear_model:LogisticRegression", "classification"),
    ],
)
def test_a_mistake_is_named(cli, arguments, cause):
    done = cli("gain", arguments)
    assert (done.code, cause in done.err) == (2, True), done.err


def test_a_threshold_on_a_family_that_is_left_out_is_refused(cli, tmp_path):
    (grid := tmp_path / "grid.toml").write_text(GRID + "thresholds.at_most.gain_outliers_ratio = 1")
    assert "needs outliers among" in cli("run", grid, "--out", tmp_path / "out").err


def test_a_model_is_shown_among_the_controls(cli, tmp_path):
    options = "weights = 'miniature'\nrows = 24\ncontexts = 1\nqueries = 2\nmeasurements = ['computation']"
    (grid := tmp_path / "grid.toml").write_text(f"models = ['tabdpt-v1.2']\ndatasets = ['diabetes']\n{options}")
    assert cli("run", grid, "--out", tmp_path / "out").code == 0
    (path,) = (tmp_path / "out" / "records").iterdir()
    result = Result(**json.loads(path.read_text())["result"])
    among, scatter, rows = COMPUTATION.panels([result])
    assert among.rows[0] == ["this model", *(f"{result.figures[f.name]:.2f}" for f in COMPUTATION.figures)]
    assert (among.rows[-1][0], among.rows[-1][-1]) == ("output link", "1.00")
    assert sum(len(points.get_offsets()) for points in scatter.figure.axes[0].collections) == 1 + 4 * 3
    shares = [float(row[3]) for row in rows.rows]
    assert shares == sorted(shares, reverse=True)
    assert 5 / 24 < sum(shares) < 1
