"""The held-out scores of classifiers and of predictive distributions, and the gate on them."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import BayesianRidge, LogisticRegression

from tfmcert.measure.measurements.distribution import coverage
from tfmcert.measure.pipeline import Bench, context_for, measure
from tfmcert.measure.setting import Setting
from tfmcert.models.adapter import LEVELS
from tfmcert.quality.scoring import crps

NORMAL = stats.norm.ppf(LEVELS)


def measured(model, dataset, **keys):
    setting = Setting(model=model, data=dataset, label="scores", **{"method": "none", "contexts": 1, "rows": 40} | keys)
    (record,) = measure(setting)
    return record, context_for(Bench().table(setting), setting, 0)


@pytest.mark.parametrize("truth", [0.0, 1.0, -3.0])
def test_crps_meets_the_closed_form_for_a_normal(truth):
    exact = truth * (2 * stats.norm.cdf(truth) - 1) + 2 * stats.norm.pdf(truth) - np.pi**-0.5
    assert crps(NORMAL[None], np.array([truth])) == pytest.approx(exact, rel=0.005)


@pytest.mark.parametrize("percent", [50, 90])
def test_a_calibrated_interval_covers_what_it_says(percent):
    truth = stats.norm.ppf((np.arange(200) + 0.5) / 200)
    assert coverage(np.tile(NORMAL, (200, 1)), truth, percent) == percent / 100


def test_the_scores_are_in_label_deviations():
    record, context = measured("sklearn.linear_model:BayesianRidge", "diabetes", measurements=["distribution"])
    mean, spread = BayesianRidge().fit(context.X, context.y).predict(context.X_held_out, return_std=True)
    errors, scale, figures = context.y_held_out - mean, context.y.std(), record.result.figures
    assert figures["log_score"] == pytest.approx(-stats.norm.logpdf(errors / scale, 0, spread / scale).mean())
    assert figures["coverage_90"] == np.mean(np.abs(errors) <= 1.644854 * spread)
    assert figures["median_error"] == pytest.approx(np.abs(errors).mean() / scale)
    assert figures["crps"] == pytest.approx(figures["ridge_crps"], rel=0.1)


def test_an_estimator_with_no_distribution_says_so():
    record, _ = measured("sklearn.linear_model:Ridge", "diabetes", measurements=["distribution"])
    assert (record.result.figures, "no predictive distribution" in record.warnings[0]) == ({}, True)


def test_the_gate_catches_quantiles_that_moved_while_the_mean_stayed(cli, tmp_path, monkeypatch):
    from tabicl import TabICLRegressor

    (tmp_path / "grid.toml").write_text(
        'models = "tabicl-v2"\nweights = "miniature"\ndatasets = "diabetes"\nrows = 16\ncontexts = 1\n'
        'method = "none"\nmeasurements = ["distribution", "accuracy"]\nestimator = { n_estimators = 1 }\n'
    )

    def failures(name):
        assert cli("run", tmp_path / "grid.toml", "--out", tmp_path / name).code == 0
        (setting,) = cli("gate --json", tmp_path / name, "--baseline", tmp_path / "old").json["settings"]
        return [check["key"] for check in setting["checks"] if not check["passed"]]

    def stretched(self, X, *arguments, predict=TabICLRegressor.predict, **options):
        found = predict(self, X, *arguments, **options)
        return found | {"quantiles": 1.05 * found["quantiles"]} if isinstance(found, dict) else found

    cli("run", tmp_path / "grid.toml", "--out", tmp_path / "old")
    assert failures("same") == []
    monkeypatch.setattr(TabICLRegressor, "predict", stretched)
    assert failures("new") == ["distribution.quantiles", "distribution.log_score"]


def test_a_classifiers_scores_are_scikit_learns():
    record, context = measured("sklearn.linear_model:LogisticRegression", "iris", measurements=["accuracy"])
    plain, figures = LogisticRegression().fit(context.X, context.y), record.result.figures
    assert figures["accuracy"] == plain.score(context.X_held_out, context.y_held_out)
    expected = metrics.log_loss(context.y_held_out, plain.predict_proba(context.X_held_out))
    assert figures["log_loss"] == pytest.approx(expected, rel=1e-4)
    assert figures["logistic_log_loss"] < figures["log_loss"]


def test_a_class_that_the_context_lacks_counts_as_missed():
    keys = dict(measurements=["accuracy"], rows=10, estimator={"n_neighbors": 1})
    record, context = measured("sklearn.neighbors:KNeighborsClassifier", "synthetic_classes_12", **keys)
    figures, seen = record.result.figures, np.isin(context.y_held_out, context.y).mean()
    assert 0 < figures["accuracy"] <= seen < 1
    assert figures["log_loss"] == pytest.approx(-np.log(1e-6) * (1 - figures["accuracy"]))


def test_certify_takes_a_classifier(cli):
    command = "certify tabdpt-v1.2 --task classification --method black-box --weights miniature --data iris --json"
    result = cli(command, "--rows 30 --contexts 1 --queries 2 --budget 24")
    assert (result.code, result.json["verdict"]) == (0, "joint")
    assert result.json["accuracy"] > 0.8
