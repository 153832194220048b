"""`compare_quality` on estimators whose difference is known."""

import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_pinball_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from tfmcert import InputError, compare_quality
from tfmcert.data.table import split_raw
from tfmcert.models.adapter import LEVELS
from tfmcert.quality.scoring import crps
from tfmcert.quality.tasks import Problems


class Linear:
    """Ridge regression that imputes, with a hook for a fault."""

    def __init__(self, penalty=1.0, fault=lambda found, model: found):
        self.penalty, self.fault = penalty, fault

    def fit(self, X, y):
        X, y = np.asarray(X, dtype=float), np.asarray(y, dtype=float)
        self.rows, self.has_gaps = len(y), np.isnan(X).any()
        self.centre, self.scale, self.mean = np.nanmean(X, 0), np.nanstd(X, 0), y.mean(0)
        Z = self.scaled(X)
        self.weights = np.linalg.solve(Z.T @ Z + self.penalty * np.eye(Z.shape[1]), Z.T @ (y - self.mean))
        self.spread = np.std(y - self.mean - Z @ self.weights)
        return self

    def scaled(self, X):
        return np.nan_to_num((np.asarray(X, dtype=float) - self.centre) / self.scale)

    def predict(self, X):
        return self.fault(self.mean + self.scaled(X) @ self.weights, self)


class WithSpread(Linear):
    width = 1.0

    def predict(self, X, return_std=False):
        mean = super().predict(X)
        return (mean, np.full(len(X), self.width * self.spread)) if return_std else mean


class WithQuantiles(Linear):
    width = 1.0

    def predict_quantiles(self, X, quantiles):
        return self.predict(X) + self.width * self.spread * norm.ppf(quantiles)[:, None]


class Classifier:
    def __init__(self, sharpness=5.0, choose=np.argmax):
        self.sharpness, self.choose = sharpness, choose

    def fit(self, X, y):
        self.classes_ = np.unique(y)[::-1]
        self.linear = Linear().fit(X, np.asarray(y)[:, None] == self.classes_)
        return self

    def predict_proba(self, X):
        odds = np.exp(self.sharpness * np.clip(self.linear.predict(X), -1, 2))
        return odds / odds.sum(1, keepdims=True)

    def predict(self, X):
        return self.classes_[self.choose(self.linear.predict(X), axis=1)]


def noisy(found, model):
    return found + 0.4 * model.spread * np.random.normal(size=len(found))


def test_identical_sides_stop_at_once_in_any_form_and_leave_the_caller_alone():
    given, state = Ridge(), np.random.get_state()[1].copy()
    found = compare_quality(given, Ridge)
    assert (found.verdict, found.change, found.interval, found.tasks) == ("no-worse", 0, (0, 0), 30)
    assert not hasattr(given, "coef_")
    assert compare_quality(Linear(fault=noisy), partial(Linear, fault=noisy)).tasks == 30
    assert (np.random.get_state()[1] == state).all()


def test_a_loss_is_worse_and_its_repair_is_better_and_a_wide_margin_lets_it_pass():
    loss, repair = compare_quality(Linear(), Linear(fault=noisy)), compare_quality(Linear(fault=noisy), Linear())
    assert (loss.verdict, repair.verdict) == ("worse", "better")
    assert 0 < loss.interval[0] < loss.change < loss.interval[1]
    assert loss.interval[0] < 1 / (1 + repair.change) - 1 < loss.interval[1]
    assert len(repair.tables) == 15
    assert max(repair.tables.values()) < 0
    assert compare_quality(Linear(), Linear(fault=noisy), margin=0.3).verdict == "no-worse"


def test_no_place_among_the_columns_is_luckier_than_another():
    def reading(column):
        return make_pipeline(FunctionTransformer(lambda X: X[:, [column]]), Linear())

    found = compare_quality(reading(0), reading(-1), budget=300)
    assert found.interval[0] < 0 < found.interval[1]


def test_an_unseeded_estimator_gets_a_seed_for_each_task_and_a_seeded_one_keeps_its_own():
    seeds = []

    class Noting(Ridge):
        def fit(self, X, y):
            seeds.append(self.random_state)
            return super().fit(X, y)

    compare_quality(Noting(), Noting(random_state=7), budget=15)
    assert (len(set(seeds[:15])), set(seeds[15:])) == (15, {7})


def test_a_slight_change_is_no_worse_and_a_seed_repeats():
    assert compare_quality(Linear(), Linear(1.1)).verdict == "no-worse"
    first, again, other = (compare_quality(Linear(), Linear(9), budget=15, seed=seed) for seed in (1, 1, 2))
    assert first.verdict == "undecided"
    assert first.change == again.change != other.change


@pytest.mark.parametrize("where", [lambda model: model.rows > 150, lambda model: model.has_gaps])
def test_sides_that_are_identical_on_most_tasks_are_not_taken_for_identical(where):
    new = Linear(fault=lambda found, model: found + 2 * model.spread * where(model))
    assert compare_quality(Linear(), new).verdict == "worse"


@pytest.mark.parametrize("kind", [WithSpread, WithQuantiles])
def test_an_overconfident_distribution_with_the_same_mean_is_worse(kind):
    found = compare_quality(kind(), type("Narrow", (kind,), {"width": 0.3})())
    assert (found.verdict, found.deciding.loss) == ("worse", "CRPS")
    assert "only the old side gives a distribution" in str(compare_quality(kind(), Linear()))


def test_the_crps_is_twice_the_mean_pinball_loss():
    truth, quantiles = np.random.default_rng(0).normal(size=9), np.sort(np.random.default_rng(1).normal(size=(9, 50)))
    losses = [mean_pinball_loss(truth, column, alpha=level) for column, level in zip(quantiles.T, LEVELS, strict=True)]
    assert crps(quantiles, truth) == pytest.approx(2 * np.mean(losses))


@pytest.mark.parametrize("new", [Classifier(sharpness=50), Classifier(choose=np.argmin)])
def test_a_classifier_is_worse_for_its_probabilities_or_its_classes_alone(new):
    found = compare_quality(Classifier(), new)
    assert (found.verdict, found.deciding.loss) == ("worse", "Brier score")


def refuse(found):
    raise ValueError("this table is not supported")


FAULTS = [refuse, lambda found: 1 / 0, lambda found: sys.exit(0), lambda found: found * np.nan, lambda found: found[1:]]


def failing(fault, where=lambda model: model.rows % 20 == 0):
    return Linear(fault=lambda found, model: fault(found) if where(model) else found)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_new_side_that_fails_at_a_few_tasks_is_worse_however_good_at_the_others(fault):
    found = compare_quality(Linear(fault=noisy), failing(fault))
    assert (found.verdict, found.change) == ("worse", np.inf)


def test_failures_of_the_old_side_are_left_out_and_told_but_a_shared_crash_cannot_pass():
    refusing, crashing = (failing(fault, lambda model: model.rows > 150) for fault in FAULTS[:2])
    for old, new in (crashing, Linear()), (refusing, refusing):
        found = compare_quality(old, new)
        assert found.verdict == "no-worse"
        assert "left out" in str(found)
    misshapen = failing(lambda found: found + found[1:], lambda model: model.rows > 150)
    assert [compare_quality(both, both).verdict for both in (crashing, misshapen)] == ["undecided"] * 2
    assert compare_quality(failing(refuse, lambda model: True), Linear()).verdict == "undecided"


def test_missing_cells_may_be_given_up_only_by_a_model_that_is_better_elsewhere():
    refusing, silent = (failing(fault, lambda model: model.has_gaps) for fault in (FAULTS[0], FAULTS[3]))
    assert compare_quality(Linear(fault=noisy), refusing).verdict == "better"
    assert compare_quality(DummyRegressor(), silent).verdict == "better"
    assert compare_quality(Linear(fault=noisy), silent).verdict == "worse"
    assert [compare_quality(old, refusing).verdict for old in (Linear(), Linear(1.1))] == ["worse", "worse"]


@pytest.fixture
def frame():
    draw = np.random.default_rng(0)
    table = pd.DataFrame({"size": draw.normal(size=300), "city": draw.choice(["Oslo", "Lima"], 300)})
    return table.assign(price=table["size"] + 2 * (table.city == "Oslo") + 0.3 * draw.normal(size=300))


class ByName:
    """It takes the user's frame, and no other table."""

    def __init__(self, city="Oslo"):
        self.city = city

    def fit(self, X, y):
        self.linear = Linear().fit(self.read(X), y)

    def read(self, X):
        return np.column_stack([X["size"], (X["city"] == self.city) + 0.01 * X["size"]])

    def predict(self, X):
        return self.linear.predict(self.read(X))


def test_the_users_table_arrives_raw_and_decides_for_an_estimator_that_takes_no_other(frame, tmp_path):
    frame.assign(price=frame.price.where(frame.index > 1)).to_csv(path := tmp_path / "houses.csv", index=False)
    found = compare_quality(ByName(), ByName("oslo"), data=path, target="price")
    assert (found.verdict, list(found.tables)) == ("worse", ["houses.csv"])
    assert "2 of 300 rows" in str(found)
    assert compare_quality(ByName(), ByName(), data=frame).verdict == "no-worse"
    assert compare_quality(Linear(), Linear(), data=frame).verdict == "undecided"


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_every_context_has_two_labels_and_all_the_classes_even_if_one_is_rare(task):
    rare = pd.DataFrame({"x": np.arange(5000.0), "y": 1.5 * (np.arange(5000) < 3)})
    for problems in Problems(task, 0), Problems(task, 0, [split_raw("rare", rare, None, task, 20)]):
        for problem in map(problems.__getitem__, range(30)):
            assert len(set(problem.y)) > 1
            assert task == "regression" or set(problem.truth) <= set(problem.y)
            assert not problems.own or set(problem.X.x).isdisjoint(problem.X_query.x)


@pytest.mark.parametrize(
    ("new", "options", "message"),
    [
        (Classifier(), {}, "old estimator is for regression and the new one for classification"),
        (Ridge(), {"task": "classification"}, "Ridge is a regressor"),
        (Linear(), {"task": "ranking"}, "unknown task"),
        ("ridge", {}, "needs fit and predict"),
        (Linear(), {"margin": -0.02}, "margin must be"),
        (Linear(), {"margin": np.nan}, "margin must be"),
        (Linear(), {"seed": -1}, "seed must be"),
        (Linear(), {"target": "price"}, "no table is given"),
        (Linear(), {"data": "diabetes", "target": "price"}, "unknown column"),
        (Linear(), {"data": pd.DataFrame(np.eye(5))}, "too small"),
        (Linear(), {"data": np.eye(50)}, "takes a data frame"),
    ],
)
def test_bad_input(new, options, message):
    with pytest.raises(InputError, match=message):
        compare_quality(Linear(), new, **options)
