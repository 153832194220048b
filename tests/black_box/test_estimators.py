import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import HuberRegressor, LogisticRegression, PoissonRegressor, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

import tfmcert
from tfmcert.black_box.bumps import bump_test, ridge_weights
from tfmcert_controls.estimators import ROUNDINGS
from tfmcert_suites.studies import estimators


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("case", estimators.CASES, ids=lambda case: case.name)
def test_each_verdict_is_that_of_theory(case):
    assert case.certify(rows=60).verdict == estimators.CONSISTENT[case.theory][-1]


@pytest.mark.parametrize(
    ("estimator", "verdict"),
    [(RandomForestRegressor(10), "joint"), (HuberRegressor(), "joint"), (estimators.WinsorizedRidge(), "nonlinear")],
)
def test_the_witness_replays_and_the_estimator_is_untouched(task, estimator, verdict):
    X, y, X_query = task
    before, labels = dict(vars(estimator)), y.copy()
    result = tfmcert.certify_estimator(estimator, X, y, X_query)
    assert result.verdict == verdict
    assert vars(estimator) == before
    assert np.array_equal(y, labels)

    witness = result.witness
    model = clone(estimator).set_params(**witness.parameters)
    replayed = [model.fit(X, labels).predict(X_query)[witness.query] for labels in witness.labels]
    assert replayed == pytest.approx(witness.predictions)
    assert np.dot(witness.coefficients, replayed) == pytest.approx(witness.difference)
    assert abs(witness.difference) > result.floor * y.std()
    np.testing.assert_allclose(np.dot(witness.coefficients, witness.labels), 0, atol=1e-12)
    assert result.effect_interval[0] <= result.effect <= result.effect_interval[1]


class Counting:
    made = fits = 0

    def __init__(self, noise=0.0):
        Counting.made += 1
        self.noise = noise

    def fit(self, X, y):
        Counting.fits += 1
        self.y = y

    def predict(self, X):
        return self.y[: len(X)] + 1e-3 * self.y[0] * self.y[1] + self.noise * np.random.default_rng().normal()


@pytest.mark.parametrize("noise", [0, 1e-9])
@pytest.mark.parametrize("budget", [18, 19, 20, 23, 40, 75])
def test_the_budget_holds_and_a_factory_runs_once(task, budget, noise):
    Counting.made = Counting.fits = 0
    result = tfmcert.certify_estimator(lambda: Counting(noise), *task, budget=budget)
    assert Counting.made == 1
    assert result.fits == Counting.fits <= budget


def test_a_weak_interaction_in_smooth_arithmetic_is_found(task):
    assert tfmcert.certify_estimator(Counting, *task).verdict == "joint"


@pytest.mark.parametrize("solver", ["lsqr", "sag", "sparse_cg"])
def test_a_solvers_tolerance_is_not_an_interaction(solver):
    X, y = load_diabetes(return_X_y=True)
    X = csr_matrix(X)
    assert tfmcert.certify_estimator(Ridge(solver=solver), X[:64], y[:64], X[64:68]).verdict == "none-found"


class RoundedHuber(HuberRegressor):
    def predict(self, X):
        return ROUNDINGS["bfloat16"](super().predict(X))


def test_rounding_does_not_hide_a_real_interaction(task):
    assert tfmcert.certify_estimator(RoundedHuber(), *task).verdict == "joint"


def test_an_estimator_that_takes_only_positive_labels(task):
    X, y, X_query = task
    result = tfmcert.certify_estimator(PoissonRegressor(alpha=0.01), X, np.exp(y), X_query)
    assert result.verdict == "joint"
    assert result.nonlinear_effect > 0


def test_frames_with_text_pass_through(task):
    X, y, _ = task
    frame = pd.DataFrame({"x": X[:, 0], "colour": np.where(X[:, 1] > 0, "red", "blue")}, index=np.arange(40)[::-1])
    model = make_pipeline(make_column_transformer((OneHotEncoder(), ["colour"]), remainder="passthrough"), Ridge())
    assert tfmcert.certify_estimator(model, frame, pd.Series(y, frame.index), frame[:3]).verdict == "none-found"


@pytest.mark.parametrize(
    ("estimator", "verdict"),
    [(LogisticRegression(), "joint"), (KNeighborsClassifier(), "none-found"), (DummyClassifier(), "none-found")],
)
def test_classifiers_with_a_rare_class(task, estimator, verdict):
    X, y, X_query = task
    classes = np.where(y > 0, "high", "low").astype(object)
    classes[7] = "rare"
    result = tfmcert.certify_estimator(estimator, X, classes, X_query)
    assert (result.verdict, result.nonlinear_effect) == (verdict, None)


def test_labels_that_permuting_cannot_change_are_undecided(task):
    X, _, X_query = task
    result = tfmcert.certify_estimator(LogisticRegression(), X, np.arange(40) == 0, X_query)
    assert (result.verdict, result.fits) == ("undecided", 0)
    assert tfmcert.certify_estimator(LogisticRegression(), X, np.arange(40) < 2, X_query).fits > 6


def test_failures_are_undecided_and_misuse_is_an_error(task):
    X, y, X_query = task
    assert "not finite" in tfmcert.certify_estimator(Counting(np.nan), *task).reason
    assert "alpha" in tfmcert.certify_estimator(Ridge(alpha=-1), *task).reason
    for arguments, cause in [
        ((object(), X, y, X_query), "needs fit and predict"),
        ((LinearSVC(), X, y > 0, X_query), "needs predict_proba"),
        ((Ridge(), X, y[:-1], X_query), "do not fit together"),
        ((Ridge(), X, np.ones(40), X_query), "no label variance"),
    ]:
        with pytest.raises(tfmcert.InputError, match=cause):
            tfmcert.certify_estimator(*arguments)


def test_the_bump_test_fires_on_a_separable_map_where_the_exact_one_does_not(task):
    X, y, X_query = task
    weights = ridge_weights(X, X_query)
    assert weights @ y == pytest.approx(
        Ridge().fit((X - X.mean(0)) / X.std(0), y).predict((X_query - X.mean(0)) / X.std(0))
    )
    fixed = bump_test(lambda v: weights @ v, y, weights)
    assert fixed.factor == pytest.approx(1)
    assert fixed.floor < 0.05 * fixed.coupled_response
    separable = bump_test(lambda v: weights @ v**3, y, weights, single=lambda v: 2 * weights @ v**3)
    assert separable.factor > 10
    assert separable.complete_over_single == pytest.approx(0.5)
