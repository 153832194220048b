"""Small estimators with one fault each, and the contract that must catch it."""

import builtins
import inspect
import logging
import os
import warnings

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from scipy.special import softmax
from scipy.stats import norm

from tfmcert.contracts.ambient import isolated, settings
from tfmcert.contracts.case import Variant
from tfmcert.contracts.judge import Judge
from tfmcert.contracts.profile import PROMISES
from tfmcert.contracts.recording import program
from tfmcert.contracts.refusals import INPUTS
from tfmcert.models.profiles.checking import check_contracts, specimen_for, suite_for


class Sound:
    """A kernel smoother that takes every kind of input and keeps every promise."""

    tfmcert_profile = dict(  # noqa: RUF012
        promises=[promise for promise in PROMISES if promise != "scikit-learn"],
        accepts=INPUTS.keys() - {"invalid", "repeated"},
        routes={"cache": {"cache": True}},
        options={"ensemble": Variant({"width": 1.2}, learns=True)},
        presets={"narrow": {"width": 0.8}},
        plainest=Variant(),
        many_queries=600,
    )

    def __init__(self, cache=False, width=1.0):
        self.cache, self.width = cache, width

    def numbers(self, X):
        if not isinstance(X, pd.DataFrame):
            X = np.array(X)
            return np.column_stack([self.column(column) for column in X.T]) if X.dtype == object else X.astype(float)
        if not X.columns.is_unique:
            raise ValueError("two columns have one name")
        columns = [X[name] for name in (X if self.names_ is None else self.names_)]
        return np.column_stack([self.column(column) for column in columns])

    def column(self, cells):
        if cells.dtype.kind == "M":
            return [np.nan if pd.isna(day) else day.toordinal() for day in cells]
        if cells.dtype.kind == "m":
            return [span.days for span in cells]
        return [np.nan if pd.isna(v) else sum(v.encode()) if isinstance(v, str) else float(v) for v in cells]

    def standardize(self, X):
        return np.nan_to_num((X[:, self.varies_] - self.mean_) / self.scale_)

    def targets(self, y):
        return np.array(y, dtype=float).ravel()

    def fit(self, X, y):
        self.names_ = list(X.columns) if isinstance(X, pd.DataFrame) else None
        X, self.y_ = self.numbers(X), self.targets(y)
        if np.isinf(X).any() or np.isnan(self.y_).any():
            raise ValueError("cells cannot be infinite, nor labels missing")
        self.varies_ = np.nanstd(X, axis=0) > 0
        self.mean_, self.scale_ = np.nanmean(X[:, self.varies_], axis=0), np.nanstd(X[:, self.varies_], axis=0)
        self.Z_ = self.standardize(X)
        return self

    def weights(self, Q):
        Z = self.standardize(self.numbers(Q)).clip(-9, 9)
        return softmax((2 * Z @ self.Z_.T - (self.Z_**2).sum(axis=1)) / self.width, axis=1)

    def point(self, Q):
        return self.weights(Q) @ self.y_

    def predict(self, Q, quantiles=None, return_std=False):
        if quantiles is not None:
            return self.point(Q)[:, None] + self.y_.std() * norm.ppf(quantiles)
        return (self.point(Q), np.full(len(Q), self.y_.std())) if return_std else self.point(Q)


class SoundClassifier(Sound):
    def targets(self, y):
        self.classes_, codes = np.unique(np.ravel(y), return_inverse=True)
        return np.eye(len(self.classes_))[codes]

    def predict_proba(self, Q):
        return self.point(Q)

    def predict_log_proba(self, Q):
        return np.log(self.predict_proba(Q))

    def predict(self, Q):
        return self.classes_[self.predict_proba(Q).argmax(axis=1)]


FAULTS = {}
SHARED = {}


def fault(caught_by, base=Sound):
    """The decorated function replaces the method that its name starts with; `sound` is the method that it replaces."""

    def register(function):
        method, _, name = function.__name__.rpartition("__")

        def replaced(self, *arguments, **options):
            return function(self, getattr(base, method, None), *arguments, **options)

        if method == "predict":  # Its parameters say which outputs it has.
            replaced.__signature__ = inspect.signature(base.predict)
        FAULTS[name] = caught_by, type(name, (base,), {method: replaced, "__module__": __name__})
        globals()[name] = FAULTS[name][1]

    return register


@fault("values/object")
def numbers__objects_become_ranks(self, sound, X):
    return sound(self, X).argsort(axis=0) * 1.0 if getattr(X, "dtype", None) == "O" else sound(self, X)


@fault("values/float32")
def numbers__float32_loses_its_fraction(self, sound, X):
    return sound(self, X).round(1) if getattr(X, "dtype", None) == "float32" else sound(self, X)


@fault("values/fortran-order")
def numbers__reads_raw_memory(self, sound, X):
    return sound(self, X.ravel(order="K").reshape(X.shape) if isinstance(X, np.ndarray) else X)


@fault("values/strided")
def targets__takes_no_negative_stride(self, sound, y):
    return sound(self, torch.from_numpy(y).numpy() if isinstance(y, np.ndarray) and y.dtype == float else y)


@fault("values/shuffled-index")
def targets__looks_labels_up_by_index(self, sound, y):
    return sound(self, y.sort_index() if isinstance(y, pd.Series) else y)


@fault("values/int64-labels/whole-labels")
def fit__keeps_the_dtype_of_the_labels(self, sound, X, y):
    sound(self, X, y)
    self.y_ = (self.y_ - self.y_.mean()).astype(np.asarray(y).dtype) + self.y_.mean()


@fault("values/uint8/whole")
def numbers__wraps_around(self, sound, X):
    return sound(self, X - 100 if isinstance(X, np.ndarray) and X.dtype != object else X)


@fault("values/categories/mixed")
def column__uses_the_codes_of_categories(self, sound, cells):
    return cells.cat.codes if cells.dtype == "category" else sound(self, cells)


@fault("values/reordered-columns")
def numbers__ignores_names(self, sound, X):
    self.names_ = None
    return sound(self, X)


@fault("queries/alone/missing-in-queries")
def standardize__imputes_from_the_batch(self, sound, X):
    return sound(self, np.where(np.isnan(X), np.nanmean(X, axis=0), X))


@fault("queries/alone/plain")
def point__squeezes(self, sound, Q):
    return sound(self, Q).squeeze()


@fault("queries/reordered/plain")
def point__sorts_its_answers(self, sound, Q):
    return np.sort(sound(self, Q))


@fault("queries/beside/far")
def standardize__rescales_by_a_far_query(self, sound, X):
    return sound(self, X) / max(1, np.nanmax(np.abs(X)) / 1e5)


@fault("queries/many")
def point__misplaces_a_chunk(self, sound, Q):
    return np.roll(sound(self, Q), len(Q) // 512)


@fault("queries/chunk-edges/plain")
def point__drops_a_full_last_chunk(self, sound, Q):
    return sound(self, Q) * (len(Q) % 500 > 0)


@fault("queries/context-itself")
def fit__knows_its_own_context(self, sound, X, y):
    sound(self, X, y)
    self.weights = lambda Q: np.eye(len(X)) if Q is X else Sound.weights(self, Q)


@fault("queries/chunk-edges/frame")
def point__misplaces_the_chunks_of_a_frame(self, sound, Q):
    return np.roll(sound(self, Q), isinstance(Q, pd.DataFrame) and len(Q) > 1024)


@fault("queries/alone/whole-context")
def numbers__rounds_a_lone_query_like_the_context(self, sound, X):
    cells = sound(self, X)
    if len(cells) > 9:
        self.is_whole_ = (cells == cells.round()).all()
    return cells.round(-1) if len(cells) == 1 and getattr(self, "is_whole_", False) else cells


@fault("routes/cache/constant-labels")
def point__builds_no_cache_for_constant_labels(self, sound, Q):
    return sound(self, Q) * (not self.cache or self.y_.std() > 0)


@fault("routes/cache/missing")
def standardize__caches_another_filler(self, sound, X):
    return sound(self, np.nan_to_num(X) if self.cache else X)


@fault("routes/cache/refit")
def fit__keeps_a_stale_cache(self, sound, X, y):
    stale = getattr(self, "Z_", None)
    sound(self, X, y)
    self.Z_ = stale if self.cache and stale is not None else self.Z_


@fault("memory/refit-labels")
def fit__skips_the_same_features(self, sound, X, y):
    if getattr(self, "seen_", None) is not X:
        self.seen_ = X
        sound(self, X, y)


@fault("memory/refit-after/nearly-empty")
def standardize__remembers_dropped_columns(self, sound, X):
    self.dropped_ = getattr(self, "dropped_", False) or np.isnan(X).all(axis=0).any()
    return sound(self, X) / (2 if self.dropped_ else 1)


@fault("memory/earlier-calls")
def point__reuses_its_buffer(self, sound, Q):
    buffer = vars(self).setdefault("buffers_", {}).setdefault(len(Q), np.empty(len(Q)))
    buffer[:] = sound(self, Q)
    return buffer


@fault("memory/other-estimator")
def point__shares_its_labels(self, sound, Q):
    self.y_ = SHARED.setdefault(self.y_.shape, self.y_)
    return sound(self, Q)


@fault("memory/pickled/plain")
def __getstate____loses_its_scale(self, sound):
    return vars(self) | ({"scale_": 1.0} if hasattr(self, "scale_") else {})


@fault("memory/pickled/plain")
def __getstate____spoils_the_original(self, sound):
    state = dict(vars(self))
    if hasattr(self, "scale_"):
        self.scale_ = 1.0
    return state


@fault("memory/untouched/missing-in-queries")
def numbers__fills_the_callers_array(self, sound, X):
    return sound(self, np.nan_to_num(X, copy=False) if isinstance(X, np.ndarray) and X.flags.writeable else X)


@fault("memory/own-copy")
def targets__keeps_the_callers_labels(self, sound, y):
    return np.asarray(y, dtype=float).ravel()


@fault("memory/global-seed/long")
def fit__subsamples_unseeded(self, sound, X, y):
    rows = np.random.permutation(len(X))[:1000]
    return sound(self, X[rows], y[rows]) if len(X) > 1000 else sound(self, X, y)


@fault("memory/does-not-reseed")
def fit__seeds_the_process(self, sound, X, y):
    np.random.seed(0)
    sound(self, X, y)


@fault("memory/leaves-settings")
def fit__silences_warnings(self, sound, X, y):
    warnings.filterwarnings("ignore")
    sound(self, X, y)


@fault("memory/pandas-output")
def point__follows_a_global_setting(self, sound, Q):
    return sound(self, Q) + (sklearn.get_config()["transform_output"] == "pandas")


@fault("equivariance/label-shift/large")
def targets__casts_before_centring(self, sound, y):
    return sound(self, y).astype(np.float32).astype(float)


@fault("equivariance/label-scale/small")
def targets__adds_an_epsilon(self, sound, y):
    return sound(self, y) + 1e-6


@fault("equivariance/context-order/long")
def fit__keeps_the_first_rows(self, sound, X, y):
    sound(self, X[:1024], y[:1024])


@fault("equivariance/idle-columns/empty")
def fit__counts_idle_columns(self, sound, X, y):
    sound(self, X, y)
    self.Z_ *= np.shape(X)[1] / 4


@fault("tables/all-constant")
def standardize__fails_with_no_column_left(self, sound, X):
    return sklearn.utils.check_array(sound(self, X))


@fault("tables/outliers")
def weights__underflows(self, sound, Q):
    kernel = np.exp(-((self.standardize(self.numbers(Q))[:, None] - self.Z_) ** 2).sum(axis=2))
    return kernel / kernel.sum(axis=1, keepdims=True)


@fault("options/ensemble")
def point__fails_under_an_option(self, sound, Q):
    return sound(self, Q) * np.sqrt(1.1 - self.width)


@fault("outputs/mean-among-quantiles")
def predict__leaves_quantiles_standardized(self, sound, Q, **options):
    found = sound(self, Q, **options)
    return (found - self.y_.mean()) / self.y_.std() if "quantiles" in options else found


@fault("outputs/quantile-levels")
def predict__sorts_the_levels(self, sound, Q, **options):
    return sound(self, Q, **{name: sorted(value) if name == "quantiles" else value for name, value in options.items()})


@fault("tables/plain", SoundClassifier)
def predict_proba__does_not_sum_to_one(self, sound, Q):
    return 0.99 * sound(self, Q)


@fault("outputs/likeliest-class/named-classes", SoundClassifier)
def predict__gives_indices(self, sound, Q):
    return self.predict_proba(Q).argmax(axis=1)


@fault("outputs/learns/ensemble", SoundClassifier)
def predict_proba__inverts_a_shuffle(self, sound, Q):
    return np.roll(sound(self, Q), self.width > 1, axis=1)


@fault("equivariance/class-names/gapped-classes", SoundClassifier)
def targets__takes_classes_for_indices(self, sound, y):
    targets = sound(self, y)
    return targets if self.classes_[0] == 0 else targets[:, ::-1]


@fault("equivariance/class-order", SoundClassifier)
def predict_proba__favours_the_first_class(self, sound, Q):
    return 0.9 * sound(self, Q) + 0.1 * (np.arange(len(self.classes_)) == 0)


@fault("outputs/columns/two-classes", SoundClassifier)
def predict_proba__swaps_two_classes(self, sound, Q):
    return sound(self, Q)[:, :: -1 if len(self.classes_) == 2 else 1]


@fault("outputs/columns/many-classes", SoundClassifier)
def targets__sorts_classes_as_text(self, sound, y):
    return sound(self, y)[:, np.argsort(self.classes_.astype(str))]


@fault("outputs/likeliest-class/bool-labels", SoundClassifier)
def predict__gives_truth_values_as_text(self, sound, Q):
    return sound(self, Q).astype(str) if self.classes_.dtype == bool else sound(self, Q)


@fault("queries/alone/every-output", SoundClassifier)
def predict__squeezes_its_classes(self, sound, Q):
    return sound(self, Q).squeeze()


@fault("memory/refit/named-classes/every-output", SoundClassifier)
def predict__keeps_the_first_names(self, sound, Q):
    return vars(self).setdefault("first_", self.classes_)[self.predict_proba(Q).argmax(axis=1)]


@fault("memory/refit/every-output")
def predict__keeps_the_first_deviation(self, sound, Q, **options):
    found = sound(self, Q, **options)
    return (found[0], vars(self).setdefault("first_", found[1])) if "return_std" in options else found


@fault("equivariance/label-scale/moderate/every-output")
def predict__leaves_the_deviation_standardized(self, sound, Q, **options):
    return (self.point(Q), np.ones(len(Q))) if "return_std" in options else sound(self, Q, **options)


@fault("memory/earlier-calls/mixed")
def column__numbers_words_as_they_come(self, sound, cells):
    seen = vars(self).setdefault("words_", {})
    return sound(self, pd.Series([seen.setdefault(v, len(seen)) if isinstance(v, str) else v for v in cells]))


@fault("memory/other-estimator")
def standardize__shares_its_scale(self, sound, X):
    if not hasattr(self, "Z_"):
        SHARED["scale"] = self.scale_
    return sound(self, X) * self.scale_ / SHARED["scale"]


@fault("queries/chunk-edges/plain")
def point__repeats_an_empty_remainder(self, sound, Q):
    found, rest = sound(self, Q), len(Q) % 256
    return np.concatenate([found[: len(Q) - rest], found[-rest:]])


@fault("outputs/learns/long")
def fit__subsamples_labels_apart(self, sound, X, y):
    sound(self, X[:1000], y[-1000:])


@fault("sizes/long/shuffled-index")
def fit__subsamples_by_label(self, sound, X, y):
    sound(self, X, y[np.arange(len(y))] if len(y) > 1000 else y)


@fault("sizes/wide/alone")
def standardize__centres_wide_queries_anew(self, sound, X):
    return sound(self, X) - (X.shape[1] > 100) * sound(self, X).mean(axis=0)


@fault("routes/cache/many")
def point__wraps_around_in_the_cache(self, sound, Q):
    return sound(self, Q)[np.arange(len(Q)) % 512] if self.cache else sound(self, Q)


@fault("routes/cache/plain")
def point__passes_the_cache_a_wrong_argument(self, sound, Q):
    return sound(self, Q, cache=True) if self.cache else sound(self, Q)


@fault("values/other-time-units/dates")
def column__counts_dates_in_their_own_unit(self, sound, cells):
    return cells.array.asi8 if cells.dtype.kind == "M" else sound(self, cells)


@fault("outputs/learns/dates")
def column__drops_dates(self, sound, cells):
    return np.zeros(len(cells)) if cells.dtype.kind == "M" else sound(self, cells)


@fault("outputs/learns/strings", SoundClassifier)
def column__keeps_only_a_strings_type(self, sound, cells):
    return sound(self, pd.Series(["text" if isinstance(cell, str) else cell for cell in cells]))


@fault("outputs/learns/last-columns")
def numbers__keeps_the_first_eight_columns(self, sound, X):
    return sound(self, X)[:, :8]


@fault("outputs/learns/plain")
def point__predicts_the_mean(self, sound, Q):
    return np.full(len(Q), self.y_.mean())


@fault("equivariance/feature-scale/moderate")
def standardize__takes_one_scale_for_all_columns(self, sound, X):
    return sound(self, X) * self.scale_ / self.scale_.mean()


def run(source):
    assert "tfmcert" not in source.replace(__name__, "")
    with isolated():  # A script is meant for a process of its own, and sets what it likes.
        exec(source, {})


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_breaks_its_contract_and_its_script_fails_until_the_repair(name, monkeypatch):
    contract, faulty = FAULTS[name]
    SHARED.clear()
    outcome = {each.name: each for each in check_contracts(faulty(), only=contract).contracts}[contract]
    assert (outcome.status, bool(outcome.script)) == ("broken", True), outcome
    SHARED.clear()
    with pytest.raises(getattr(builtins, outcome.kind) if outcome.crashed else AssertionError):
        run(outcome.script)
    SHARED.clear()
    monkeypatch.setitem(globals(), name, faulty.__base__)
    run(outcome.script)


@pytest.mark.parametrize(
    "name",
    [
        "keeps_the_first_rows",
        "misplaces_the_chunks_of_a_frame",
        "rounds_a_lone_query_like_the_context",
        "builds_no_cache_for_constant_labels",
    ],
)
def test_a_fault_of_a_choice_with_few_rows_or_none_is_found_before_the_pairs(name):
    contract, faulty = FAULTS[name]
    assert contract in [each.name for each in check_contracts(faulty(), only="[!p]*").findings]


@pytest.mark.parametrize("name", ["subsamples_by_label", "centres_wide_queries_anew", "wraps_around_in_the_cache"])
def test_a_fault_at_size_is_found_before_the_pairs_without_a_profile(name, monkeypatch):
    monkeypatch.delattr(Sound, "tfmcert_profile")
    assert check_contracts(FAULTS[name][1](), only=["queries/*", "values/*"]).findings


SETTERS = {
    "divide": lambda: np.seterr(divide="ignore"),
    "precision": lambda: np.set_printoptions(precision=3),
    "assume_finite": lambda: sklearn.set_config(assume_finite=True),
    "display.max_rows": lambda: pd.set_option("display.max_rows", 3),
    "A_NEW_VARIABLE": lambda: os.environ.update(A_NEW_VARIABLE="1"),
    "AN_OLD_VARIABLE": lambda: os.environ.pop("AN_OLD_VARIABLE", None),
    "root logger": lambda: logging.getLogger().setLevel(5),
    "set_grad_enabled": lambda: torch.set_grad_enabled(False),
    "working folder": lambda: os.chdir(os.pardir),
    "cuda.matmul.fp32_precision": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
}


class Meddling(Sound):
    def __init__(self, setting):
        super().__init__()
        self.setting = setting

    def fit(self, X, y):
        SETTERS[self.setting]()
        return super().fit(X, y)


@pytest.mark.parametrize("setting", SETTERS)
def test_a_changed_setting_breaks_one_contract_which_names_it_as_its_script_does(setting, monkeypatch):
    monkeypatch.setenv("AN_OLD_VARIABLE", "1")
    before = settings()
    report = check_contracts(Meddling(setting), only=["memory/leaves-settings", "queries/alone/plain"])
    (outcome,) = report.broken
    assert (outcome.name, report.counts) == ("memory/leaves-settings", "1 hold, 1 broken")
    assert setting in outcome.detail
    with pytest.raises(AssertionError, match=setting):
        run(outcome.script)
    assert settings() == before


NOT_HELD = {
    "tables/infinite": "refused",
    "tables/missing-label": "refused",
    "tables/repeated-labels": "refused",
    **{f"memory/untouched/{table}/alone": "refused" for table in ("infinite", "missing-label", "repeated-labels")},
    "queries/beside/infinite": "holds",
    "memory/leaves-parameters": "skipped",
    "memory/switched-off/cache": "skipped",
    "network/finite": "skipped",
    "network/labels/plain": "skipped",
}


@pytest.mark.parametrize("sound", [Sound, SoundClassifier])
def test_a_sound_estimator_keeps_every_contract_and_covers_the_pairs(sound):
    report = check_contracts(sound())
    assert report.passed, report
    found = {each.name: each.status for each in report.contracts if "scikit-learn" not in each.name}
    assert {name: status for name, status in found.items() if status != "holds"}.items() <= NOT_HELD.items()
    assert report.pairs[0] > 0.8 * report.pairs[1] > 2000


@pytest.mark.parametrize("sound", [Sound, SoundClassifier])
def test_the_recording_of_every_case_that_holds_runs_and_passes(sound, tmp_path):
    suite = suite_for(specimen_for(sound()))
    judge = Judge(suite.specimen, suite.space)
    vars(judge)["_fence"] = None  # Its audit hook would stay with this process.
    for number, (name, case) in enumerate(suite.first.items()):
        if name not in NOT_HELD and "scikit-learn" not in name and suite.space.cost(case) < 10:
            (journal := tmp_path / str(number)).touch()
            judge.record(case, journal)
            source = program(journal, name)
            assert "assert" in source or "learns" in name, name
            run(source)


@pytest.mark.parametrize("sound", [Sound, SoundClassifier])
def test_every_relation_and_form_can_fail_at_its_real_tolerance(sound):
    """The estimator is right on the plain way to the answers, and a little wrong on every other."""

    class Wayward(sound):
        def point(self, Q):
            frame = inspect.currentframe()
            while frame and frame.f_code.co_name not in ("ask", "reordered_columns"):
                frame = frame.f_back
            return super().point(Q) + 0.3 * bool(frame) * (self.y_.std() or 1)

    suite = suite_for(specimen_for(Wayward()))
    compared = {
        name: case
        for name, case in suite.first.items()
        if (lead := suite.space.lead(case))
        and lead.stage not in ("trait", "option", "own")
        and NOT_HELD.get(name) != "refused"
    }
    suite.bench.run(compared.values())
    suite.close()
    assert len(compared) > 80
    assert [name for name, case in compared.items() if suite.bench.judged[case].status != "broken"] == [
        "memory/pickled/plain",  # A local class cannot be pickled,
        "memory/switched-off/cache",  # and this one has no set_params.
    ]
