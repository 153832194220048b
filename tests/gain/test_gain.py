"""`needed` is never said of a map that takes one label at a time, and is said of the Bayes predictor."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

from tfmcert.data.synthetic import Stream
from tfmcert.errors import AssumptionError, InputError
from tfmcert.gain import reference as cache
from tfmcert.gain.reference import fit_reference
from tfmcert.gain.trial import draw_trial, family_named, joint_gain, judge, replaying
from tfmcert_controls.families import ROWS
from tfmcert_controls.optimal import bayes, best_fixed_weights
from tfmcert_suites.studies.gain import separable_predictors

PAIR = family_named("hidden-pair")


class Wrapped:
    """A function of the raw labels, as an estimator."""

    def __init__(self, function):
        self.function = function

    def fit(self, X, y):
        self.y = y

    def predict(self, X):
        return self.function(self.y)


def test_the_bayes_predictor_is_needed():
    gain = joint_gain(Wrapped(lambda y: bayes(PAIR, y[None], Stream(0))[0]), "hidden-pair", tasks=100)
    assert gain.needed
    assert gain.ratio_interval[0] < gain.bayes_ratio < gain.ratio_interval[1] < 0.5


def test_an_estimator_never_learns_a_tasks_mean_or_scale():
    seen = []
    joint_gain(Wrapped(lambda y: seen.append(y) or np.zeros(32)), tasks=100)
    assert len(np.unique(seen, axis=0)) == 100
    np.testing.assert_allclose([np.mean(seen, axis=1), np.std(seen, axis=1) - 1], 0, atol=1e-12)


def test_the_best_fixed_weights_score_their_closed_form():
    weights = best_fixed_weights(PAIR)[0]
    gain = joint_gain(Wrapped(lambda y: y @ weights), seed=3)
    assert not gain.needed
    assert gain.ratio_interval[0] < gain.fixed_ratio < gain.ratio_interval[1] < 1.1
    assert gain != joint_gain(Wrapped(lambda y: y @ weights), seed=4)
    assert gain == joint_gain(Wrapped(lambda y: y @ weights), seed=3)


@pytest.mark.parametrize("name", ["known-kernel", "outliers"])
def test_a_reference_from_few_tasks_still_bounds_better_separable_maps(name, monkeypatch):
    """The rival has five times the tasks, so it beats the fitted map, and only the bracket stops a false `needed`."""
    monkeypatch.setattr("tfmcert.gain.reference.BAYES_TASKS", 2)
    family = family_named(name)
    reference, rival = fit_reference(family, 2_000, knots=4), fit_reference(family, 10_000, knots=5)
    assert reference.low < rival.fresh_risk < reference.fresh_risk < reference.high
    predictors = separable_predictors(family, reference, rival.separable).values()
    for tasks in (draw_trial(family, seed) for seed in range(20)):
        assert not any(judge(tasks, predict(tasks.labels), reference).needed for predict in predictors)


def test_the_bracket_holds_the_one_optimum_that_is_known():
    reference = fit_reference(family_named("known-kernel"), 10_000)
    assert reference.low < reference.in_sample_risk < reference.fixed_risk < reference.fresh_risk < reference.high
    assert reference.risk == pytest.approx(reference.fixed_risk, rel=0.01)


def test_a_map_with_the_sample_deviation_is_given_its_own_labels():
    z, ratio = draw_trial(PAIR, 0).labels[0], (1 - 1 / ROWS) ** 0.5
    predict = replaying(lambda y: y[:2] ** 2, torch.tensor(z[::-1] * ratio))
    np.testing.assert_allclose(predict(z), z[:2] ** 2 * ratio)


def test_the_reference_is_fitted_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    fitted, fits = cache.cached_reference(PAIR), []
    monkeypatch.setenv("TFMCERT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "fit_reference", lambda family: fits.append(family) or fitted)
    cache.cached_reference(PAIR)
    read = cache.cached_reference(PAIR)
    assert (len(fits), read.low, read.high) == (1, fitted.low, fitted.high)
    np.testing.assert_array_equal(read.separable.coefficients, fitted.separable.coefficients)
    (path,) = (tmp_path / "gain").iterdir()
    for damaged in (path.read_bytes()[:-500], b"", b"text"):
        path.write_bytes(damaged)
        assert cache.cached_reference(PAIR).low == fitted.low
    cache.cached_reference(family_named("known-kernel"))
    cache.cached_reference(family_named("outliers"))
    monkeypatch.setenv("TFMCERT_CACHE", str(path))
    cache.cached_reference(PAIR)
    assert len(fits) == 7


def test_a_table_gives_its_first_varying_columns():
    values = Stream(0).normal(200, 12)
    table = pd.DataFrame(values).assign(text=np.where(values[:, 0] > 0, "a", "b"), constant=1.0).iloc[:, ::-1]
    table.iloc[::7, 2] = np.nan
    features = family_named("hidden-feature", table).features
    assert (features.shape, len(np.unique(features[:, 0]))) == ((96, 8), 2)
    np.testing.assert_allclose(features[:ROWS].mean(0), 0, atol=1e-12)


@pytest.mark.parametrize(
    ("estimator", "options", "error", "cause"),
    [
        (Ridge(), {"family": "hidden-pairs"}, InputError, "did you mean 'hidden-pair'"),
        (Ridge(), {"seed": -1}, InputError, "seed"),
        (Ridge(), {"tasks": 10}, InputError, "from 100 to"),
        (Ridge(), {"X": np.eye(50)}, InputError, "at least 96 rows"),
        (Ridge(), {"X": np.arange(100.0)[:, None]}, InputError, "two features"),
        (LogisticRegression(), {}, InputError, "classifier"),
        (Wrapped(lambda y: np.zeros((32, 2))), {}, InputError, "one number for each row"),
        (Wrapped(lambda y: np.full(32, np.nan)), {}, AssumptionError, "not finite"),
        (Wrapped(lambda y: np.full(32, 1e200)), {}, AssumptionError, "too large"),
    ],
)
def test_a_mistake_is_named(estimator, options, error, cause):
    with pytest.raises(error, match=cause):
        joint_gain(estimator, **options)
