"""Any object with fit and predict: sound ones pass, and the caller's choices are kept."""

import os
import random
import resource
import sys
import threading
import time
import zlib
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, RidgeCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tfmcert import InputError, Profile, TfmcertWarning, check_contracts
from tfmcert.models.model import Model


class LeastSquares:
    """It takes arrays of finite numbers, and checks nothing."""

    def fit(self, X, y):
        self.weights = np.linalg.lstsq(np.c_[X, np.ones(X.shape[0])], y, rcond=None)[0]

    def predict(self, X):
        return X @ self.weights[:-1] + self.weights[-1]


class Neighbours:
    def fit(self, X, y):
        self.X, self.y = np.asarray(X, dtype=float), np.asarray(y, dtype=float)
        return self

    def predict(self, X):
        distances = np.square(np.asarray(X, dtype=float)[:, None] - self.X).sum(axis=2)
        return self.y[np.argpartition(distances, 3, axis=1)[:, :3]].mean(axis=1)


class CentroidClassifier:
    """It has no probabilities, and no `classes_`."""

    def fit(self, X, y):
        X, y = np.asarray(X, dtype=float), np.asarray(y)
        self.names = np.unique(y)
        self.centres = np.stack([X[y == name].mean(axis=0) for name in self.names])

    def predict(self, X):
        return self.names[np.square(np.asarray(X, dtype=float)[:, None] - self.centres).sum(axis=2).argmin(axis=1)]


class Tensors(LeastSquares):
    def predict(self, X):
        return torch.tensor(np.array(super().predict(X)), dtype=torch.float32)


def statuses(report):
    return {outcome.name: outcome.status for outcome in report.contracts}


@pytest.mark.parametrize(
    "estimator",
    [
        Neighbours,
        CentroidClassifier(),
        lambda: Tensors(),
        Ridge(),
        RidgeClassifier(),
        RandomForestRegressor(2, warm_start=True),
        GradientBoostingRegressor(n_estimators=4, learning_rate=0.5),
        KNeighborsClassifier(),
        make_pipeline(
            make_column_transformer(
                (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
                (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
            ),
            LogisticRegression(),
        ),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_a_sound_estimator_passes(estimator):
    report = check_contracts(estimator)
    assert report.passed, report
    assert list(statuses(report).values()).count("holds") > 55


def test_a_refusal_is_told_from_a_kind_of_input_that_was_never_offered():
    only = ["tables/missing", "values/lists", "equivariance/label-shift/large"]
    assert statuses(check_contracts(Ridge(), only=only)) == dict(
        zip(only, ["refused", "holds", "skipped"], strict=True)
    )
    assert statuses(check_contracts(LeastSquares(), only=only))["values/lists"] == "skipped"
    declared = {"accepts": ["missing", "lists"], "promises": ["label-shift"]}
    assert list(statuses(check_contracts(Ridge(), only=only, profile=declared)).values()) == [
        "broken",
        "holds",
        "holds",
    ]


def test_an_input_that_a_new_estimator_takes_cannot_be_refused_later():
    class Stubborn(Ridge):
        def fit(self, X, y):
            if hasattr(self, "feature_names_in_") and not hasattr(X, "columns"):
                raise ValueError("pass a data frame")
            return super().fit(X, y)

    assert statuses(check_contracts(Stubborn(), only="memory/refit-after/dates")) == {
        "memory/refit-after/dates": "broken"
    }


@pytest.mark.parametrize(
    ("options", "spans_releases", "status"),
    [({"solvr": "svd"}, False, "broken"), ({"solvr": "svd"}, True, "skipped"), ({"solver": "lbfgs"}, True, "broken")],
)
def test_only_a_profile_for_several_releases_may_name_an_absent_option(options, spans_releases, status):
    profile = {"options": {"mine": options}, "spans_releases": spans_releases}
    assert statuses(check_contracts(Ridge(), only="options/mine", profile=profile)) == {"options/mine": status}


@pytest.mark.parametrize("lay_out", [np.array, np.transpose, list, lambda found: found.T.tolist(), np.atleast_3d])
def test_quantiles_are_read_in_any_layout_whatever_else_is_declared(lay_out):
    class WithQuantiles(Ridge):
        def predict_quantiles(self, X, levels):
            return lay_out(np.add.outer(np.subtract(levels, 0.5), self.predict(X)))

    declared = {"sizes": {"big": {"rows": 90}}}
    found = check_contracts(WithQuantiles(), only=["outputs/quantile-levels", "tables/big"], profile=declared)
    assert list(statuses(found).values()) == ["holds", "holds"]


def test_classes_without_probabilities_can_promise_their_order():
    report = check_contracts(
        CentroidClassifier(), only="equivariance/class-order", profile={"promises": ["class-order"]}
    )
    assert statuses(report) == {"equivariance/class-order": "holds"}


CHUNK = 512


class Chunked:
    def __init__(self, chunked=False):
        self._chunked = chunked

    def fit(self, X, y):
        pass

    def predict(self, X):
        return X[np.arange(len(X)) % (CHUNK if self._chunked else len(X)), 0]


class WithAnArray(RidgeCV):
    def predict(self, X):
        return super().predict(X) + (len(X) > CHUNK)


class WithKeywords(LeastSquares):
    def __init__(self, **options):
        self.options = options

    def predict(self, X):
        return super().predict(X) + self.options.get("shift", 0) * (len(X) > CHUNK)


@pytest.mark.parametrize(
    "given",
    [Chunked(True), partial(Chunked, True), WithAnArray(alphas=np.logspace(-1, 1, 3)), WithKeywords(shift=5)],
    ids=["private", "partial", "array", "keywords"],
)
def test_a_script_has_the_estimators_arguments_of_any_kind(given, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "Chunked", None)  # It cannot be imported, as one in `__main__` cannot.
    (broken,) = check_contracts(given, only="queries/many").broken
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        exec(broken.script, {})


def test_the_script_of_an_estimator_that_uses_the_global_generator_passes_after_the_repair(monkeypatch):
    (broken,) = check_contracts(Jittering(), only="queries/alone/plain").broken
    monkeypatch.setattr(Jittering, "bias", 0.0)
    exec(broken.script, {})
    assert check_contracts(Jittering(), only="queries/alone/plain").passed


class Jittering(LeastSquares):
    bias = 1.0

    def fit(self, X, y):
        super().fit(X, y + np.random.normal(size=len(y)))

    def predict(self, X):
        return super().predict(X) + self.bias * (len(X) == 1)


def test_the_callers_estimator_and_random_state_are_left_alone():
    forest = RandomForestRegressor(2)
    np.random.seed(3)
    report = check_contracts(forest, only="memory/global-seed/plain")
    assert np.random.random() == np.random.RandomState(3).random()
    assert report.options == {"random_state": 0}
    assert forest.random_state is None
    assert not hasattr(forest, "estimators_")


def test_what_was_set_on_the_object_by_hand_is_checked_too():
    class Offset(Ridge):
        def predict(self, X):
            return super().predict(X) + getattr(self, "leak", 0) * len(X)

    estimator = Offset()
    estimator.leak = 0.1
    assert not check_contracts(estimator, only="queries/alone/plain").passed
    assert statuses(check_contracts(Offset(), only="memory/pickled/plain")) == {"memory/pickled/plain": "skipped"}


def test_a_switch_named_for_a_cache_is_a_route_and_a_fit_may_not_change_a_parameter():
    class Cached(BaseEstimator):
        def __init__(self, use_cache=False, k=50):
            self.use_cache, self.k = use_cache, k

        def fit(self, X, y):
            self.k, self.mean_ = min(self.k, len(X)), np.mean(y[self.use_cache :])

        def predict(self, X):
            return np.full(len(X), self.mean_)

    found = statuses(check_contracts(Cached(), only=["routes/use_cache=True/plain", "memory/leaves-parameters"]))
    assert list(found.values()) == ["broken", "broken"]


def test_the_tolerance_follows_the_arithmetic():
    """The same gap is rounding for an estimator that one rounding moves as far, and else a fault."""

    class Nudged(Ridge):
        hashes = False

        def predict(self, X):
            return super().predict(X) + 0.002 * (len(X) == 1) + 0.002 * self.hashes * np.sin(1e8 * X[:, 0])

    steady, hashing = Nudged(), Nudged()
    hashing.hashes = True
    (fault,), (rounding,) = (check_contracts(each, only="queries/alone/plain").contracts for each in (steady, hashing))
    assert (fault.status, rounding.status) == ("broken", "holds")
    assert fault.gap == pytest.approx(rounding.gap, rel=1e-3)


def test_a_crash_on_the_plain_table_is_the_only_failure():
    class Crashing(LeastSquares):
        def predict(self, X):
            return X[:, 99]

    (broken,) = check_contracts(Crashing()).broken
    assert (broken.name, broken.crashed) == ("tables/plain", True)


def test_a_crash_is_placed_in_the_estimators_own_code():
    class Choosing(LeastSquares):
        def predict(self, X):
            return random.choice([])

    (outcome,) = check_contracts(Choosing(), only="tables/plain").contracts
    assert "in predict (test_estimators.py, line" in outcome.detail


def test_the_search_finds_a_fault_that_needs_two_things_and_shrinks_it():
    class Narrow(Ridge):
        def predict(self, X):
            return super().predict(X) + (self.n_features_in_ == 8) * (len(X) == 1)

    assert check_contracts(Narrow(), only="queries/alone").passed
    (found,) = check_contracts(Narrow(), only="tables/plain", search=40).broken
    assert found.name.startswith("search/queries/")
    assert found.name.endswith("/8-columns")
    assert not check_contracts(Narrow(), only=found.name).passed
    assert check_contracts(Ridge(), only="tables/plain", search=3).passed


class Clipping(LeastSquares):
    def fit(self, X, y):
        super().fit(X, np.maximum(y, np.quantile(y, 0.1)))


class Faint(Tensors):
    def predict(self, X):
        return 3 + 2e-7 * super().predict(X)


@pytest.mark.parametrize(("estimator", "status"), [(LeastSquares, "holds"), (Clipping, "broken"), (Faint, "skipped")])
def test_lost_labels_are_told_from_an_estimator_that_hardly_heeds_any(estimator, status):
    (outcome,) = check_contracts(
        estimator, only="outputs/labels-count", profile={"promises": ["every-label"]}
    ).contracts
    assert outcome.status == status


@pytest.mark.parametrize(("kept", "status"), [(0.5, "holds"), (0.3, "broken")])
def test_a_loss_of_skill_is_counted_in_explained_variance(kept, status):
    class Shrinking(LeastSquares):
        def fit(self, X, y):
            super().fit(X, y.mean() + (kept if len(X) > 1000 else 1) * (y - y.mean()))

    (outcome,) = check_contracts(Shrinking, only="outputs/learns/long").contracts
    assert outcome.status == status
    assert outcome.gap == pytest.approx((1 - kept) ** 2, abs=0.05)


@pytest.mark.parametrize(("queries", "status"), [(1, "broken"), (np.inf, "refused")])
def test_a_size_that_is_answered_in_a_batch_cannot_be_refused_for_a_lone_query(queries, status):
    class Choosy(Neighbours):
        def predict(self, X):
            if len(self.X) > 1000 and len(X) <= queries:
                raise ValueError("not after so many rows")
            return super().predict(X)

    assert statuses(check_contracts(Choosy, only="sizes/long/alone"))["sizes/long/alone"] == status


def test_an_estimator_may_refuse_fewer_rows_than_the_plain_table_has():
    assert check_contracts(KNeighborsRegressor(40), only=["tables/*", "memory/*"]).passed


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("at most 1,000 rows are supported"), "refused"),
        (RuntimeError("internal error, please report this bug"), "broken"),
        (AssertionError("too many rows"), "broken"),
        (ValueError(), "broken"),
        (MemoryError(), "undecided"),
        (torch.OutOfMemoryError("too many rows"), "undecided"),
    ],
    ids=repr,
)
def test_only_an_error_about_the_input_that_is_raised_on_purpose_is_a_refusal(error, status):
    class Limited(LeastSquares):
        def fit(self, X, y):
            if len(X) > 1000:
                raise error
            super().fit(X, y)

    report = check_contracts(Limited, only=["tables/plain", "tables/long"])
    assert statuses(report)["tables/long"] == status
    assert report.passed == (status == "refused")


@pytest.mark.parametrize(
    ("end", "status", "detail"),
    [
        (sys.exit, "broken", "SystemExit"),
        (os.abort, "broken", "SIGABRT"),
        (partial(os._exit, 0), "broken", "exited with code 0"),
        (partial(time.sleep, 600), "undecided", "did not finish"),
    ],
    ids=["exit", "abort", "_exit", "hang"],
)
def test_the_end_of_its_process_costs_one_contract(end, status, detail):
    class Ending(Squeezing):
        def fit(self, X, y):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            return end() if len(X) > 1000 else super().fit(X, y)

    only = ["tables/long", "queries/alone/plain", "values/float32"]
    report = check_contracts(Ending, only=only, timeout=3 if status == "undecided" else None)
    assert [statuses(report)[name] for name in only] == [status, "broken", "holds"]
    assert detail in next(each.detail for each in report.contracts if each.name == "tables/long")


class Raising(LeastSquares):
    def fit(self, X, y):
        raise RuntimeError("checkpoint not found")


class Noisy(LeastSquares):
    def predict(self, X):
        exact = super().predict(X)
        return exact + 50 * np.random.RandomState(zlib.crc32(exact.tobytes())).normal(size=len(exact))


@pytest.mark.parametrize(
    ("estimator", "only", "known"),
    [
        (Raising, "queries", {}),
        (Raising, "queries", {"tables/plain": "no weights"}),
        (Noisy, "queries/alone/plain", {}),
        (Ridge, "tables/missing", {}),
    ],
)
def test_what_was_not_judged_does_not_pass(estimator, only, known):
    assert not check_contracts(estimator, only=only, known=known).passed


@pytest.mark.parametrize("form", [dict, Profile])
def test_a_profile_takes_its_short_forms_either_way(form):
    profile = form(promises="label-shift", sizes={"big": {"rows": 90}}, steady={"tol": 1e-6})
    report = check_contracts(Ridge(), only=["tables/big", "equivariance/label-shift"], profile=profile)
    assert set(statuses(report).values()) == {"holds"}
    assert report.options["tol"] == 1e-6


def test_a_known_failure_names_a_distribution_and_not_its_module(tmp_path, monkeypatch):
    (info := tmp_path / "my_models-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-models\nVersion: 1.0\n")
    (info / "top_level.txt").write_text(__name__.partition(".")[0])
    monkeypatch.syspath_prepend(tmp_path)
    for versions, status in (("<2", "known"), (">=2", "broken")):
        known = [dict(contracts=["queries"], reason="by design", package="My_Models", versions=versions)]
        assert check_contracts(Squeezing(), only="queries/alone/plain", known=known).contracts[0].status == status


class Squeezing(LeastSquares):
    def predict(self, X):
        return super().predict(X) + 0.1 * (len(X) == 1)


def test_a_known_failure_passes_up_to_its_bound_and_a_stale_one_warns(tmp_path):
    only = "queries/alone/plain"
    (outcome,) = check_contracts(Squeezing(), only=only, known={"queries/alone": "by design"}).contracts
    assert (outcome.status, outcome.detail) == ("known", "by design")
    (tmp_path / "known.toml").write_text('[[known]]\ncontracts = ["queries/*"]\nreason = "small"\nat_most = 0.001')
    assert not check_contracts(Squeezing(), only=only, known=tmp_path / "known.toml").passed
    for scope in (
        {"task": "classification"},
        {"kind": "not finite"},
        {"place": "fit"},
        {"package": "tabicl"},
        {"estimators": ["Ridge"]},
    ):
        assert not check_contracts(Squeezing(), only=only, known=[dict(contracts=[only], reason="?", **scope)]).passed
    for pattern in (only, "no/such/contract"):
        with pytest.warns(TfmcertWarning, match="matches no contract that fails"):
            assert check_contracts(LeastSquares(), only=only, known={pattern: "mended"}).stale == (pattern,)
    at_times = [dict(contracts=[only], reason="with some weights", sometimes=True)]
    assert not check_contracts(LeastSquares(), only=only, known=at_times).stale


@pytest.mark.parametrize(
    ("estimator", "arguments", "message"),
    [
        (object(), {}, "needs fit and predict"),
        (Ridge(), {"only": "queries/alome/plain"}, "did you mean 'queries/alone/plain'"),
        (Ridge(), {"timeout": 0}, "positive number of seconds"),
        (Ridge(), {"task": "ranking"}, "unknown task"),
        (GaussianNB(), {"task": "regression"}, "is a classifier"),
        (Ridge(), {"known": {"tables": ""}}, "each has contracts and a reason"),
        (Ridge(), {"known": "absent.toml"}, "cannot read"),
        (Ridge(), {"profile": {"promises": ["label-shfit"]}}, "did you mean 'label-shift'"),
        (Ridge(), {"profile": {"accepts": "mising"}}, "did you mean 'missing'"),
        (Ridge(), {"profile": {"routes": {"solver": "svd"}}}, "dicts by name"),
        (Ridge(), {"profile": {"route": {}}}, "did you mean 'routes'"),
    ],
)
def test_bad_input(estimator, arguments, message):
    with pytest.raises(InputError, match=message):
        check_contracts(estimator, **arguments)


def test_an_estimator_that_cannot_be_copied_needs_a_factory():
    locked = LeastSquares()
    locked.lock = threading.Lock()
    with pytest.raises(InputError, match="pass a function"):
        check_contracts(locked)


def test_pytest_gets_one_case_for_each_contract(pytester):
    pytester.makepyfile(f"""
        import tfmcert
        from {Squeezing.__module__} import Squeezing

        only = ["tables/plain", "tables/mixed", "queries/alone/plain", "queries/alone/discrete"]

        @tfmcert.parametrize_with_contracts(Squeezing(), only=only, known={{"*/discrete": "accepted"}})
        def test_contract(contract):
            contract()
    """)
    result = pytester.runpytest_inprocess("-p", "no:cacheprovider")
    result.assert_outcomes(passed=1, skipped=1, failed=1, xfailed=1)
    result.stdout.fnmatch_lines(["*test_contract[[]queries/alone/plain[]]*", "*assert_allclose*"])


@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("name", ["tabicl-v2", "tabpfn-v3", "tabdpt-v1.2", "tabfm"])
def test_a_packages_own_estimator_gets_its_routes_and_known_failures(name, task):
    estimator = Model(name, "miniature", task=task).public_estimator()
    known = {"tabdpt-v1.2": "values/strided", "tabfm": "tables/all-constant"}.get(
        name, "equivariance/feature-scale/small"
    )
    route = "routes/low-memory" if name == "tabpfn-v3" else "routes/batch_size=3"
    report = check_contracts(estimator, only=[known, route])
    assert report.passed, report
    assert statuses(report)[f"{route}/plain"] == "holds"
    assert statuses(report)[known] == "known"


def test_the_preprocessing_that_a_checkpoint_asks_for_breaks_no_contract_about_something_else():
    only = ["equivariance/idle-columns/empty", "presets/v3/empty-column", "options/transform-norm_and_kdi-in-budget"]
    estimator = Model("tabpfn-v2.6", "miniature-released-presets").public_estimator()
    found = statuses(check_contracts(estimator, only=[*only, "equivariance/feature-shift/moderate"]))
    assert found == dict.fromkeys(only, "holds") | {"equivariance/feature-shift/moderate": "known"}


def test_a_fault_planted_in_a_package_is_caught_and_its_script_runs_alone():
    sound = Model("tabicl-v2", "miniature").public_estimator()

    class Planted(type(sound)):
        def __init__(self, **options):
            super().__init__(**options)

        def _batch_forward_with_cache(self, *arguments, **options):
            return 1.01 * super()._batch_forward_with_cache(*arguments, **options)

    (broken,) = check_contracts(Planted(**sound.get_params()), only="routes/kv-cache/plain").broken
    assert 0 < broken.gap < 0.05
    (known,) = check_contracts(sound, only="outputs/variance").contracts
    assert "import tfmcert" not in known.script
    assert "from tfmcert" not in known.script
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        exec(known.script, {})
