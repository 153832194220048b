import os
from itertools import count

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from sklearn.ensemble import GradientBoostingRegressor, HistGradientBoostingRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import DotProduct
from sklearn.linear_model import HuberRegressor, Ridge
from sklearn.tree import DecisionTreeRegressor

import tfmcert
from tfmcert_controls.estimators import LabelsOnly
from tfmcert_suites.studies import null_trials


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("family", null_trials.FAMILIES)
def test_null_estimators_get_no_false_verdict(family):
    verdicts = [null_trials.null_trial(family, seed) for seed in range(25)]
    assert "false" not in verdicts
    assert "none-found" in verdicts


@pytest.mark.parametrize(("precision", "strength"), [("float64", 1e-5), ("float32", 1e-4), ("bfloat16", 0.3)])
def test_a_small_real_interaction_is_found(precision, strength):
    assert all(null_trials.finds(strength, precision, seed) for seed in range(5))


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("budget", [18, 40])
def test_the_interval_covers(budget, queries):
    assert null_trials.coverage("product", queries, budget, trials=60, draws=600) >= 0.9


def test_amplified_rounding_is_undecided_and_named(task):
    X, y, X_query = task
    found = tfmcert.certify_estimator(GaussianProcessRegressor(DotProduct(), optimizer=None), 100 * X, y, 100 * X_query)
    assert (found.verdict, "ill-conditioned" in found.reason) == ("undecided", True)


def test_randomness_that_no_seed_reaches_is_noise(task):
    weights = np.random.default_rng(0).normal(size=(256, 3, 40)) / 6
    found = tfmcert.certify_estimator(LabelsOnly(lambda labels: weights[os.urandom(1)[0]] @ labels), *task)
    assert found.verdict == "undecided"


@pytest.mark.parametrize("period", range(2, 9))
def test_state_with_a_period_is_no_interaction(task, period):
    weights = np.random.default_rng(0).normal(size=(2, 3, 40)) / 6
    for phase in range(period):
        calls = count(phase)
        estimator = LabelsOnly(lambda labels, calls=calls: weights[int(next(calls) % period == 0)] @ labels)
        assert tfmcert.certify_estimator(estimator, *task).verdict == "undecided"


@pytest.mark.parametrize(
    "estimator",
    [
        DecisionTreeRegressor(),
        GradientBoostingRegressor(n_estimators=8, learning_rate=0.5),
        HistGradientBoostingRegressor(max_iter=5, learning_rate=0.5, min_samples_leaf=4),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_jumps_do_not_hide_a_trees_interaction(task, estimator):
    assert tfmcert.certify_estimator(estimator, *task).verdict == "joint"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_solver_that_stops_early_is_named(task):
    y = task[1]
    found = tfmcert.certify_estimator(HuberRegressor(max_iter=3), *task)
    assert (found.verdict, "ran out of iterations" in found.reason) == ("joint", True)
    X = np.random.default_rng(0).normal(size=(43, 30)) * np.logspace(0, 2, 30)
    found = tfmcert.certify_estimator(Ridge(tol=1e-3), csr_matrix(X[:40]), y, csr_matrix(X[40:]))
    assert (found.verdict, "vanishes when tol is tightened" in found.reason) == ("undecided", True)
