from functools import cache, partial
from typing import Literal

import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from tfmcert.compare.costs import with_counts
from tfmcert.cost import workloads
from tfmcert.cost.counts import Counts
from tfmcert.cost.workloads import SERVED, SIZES, Size, count_workloads
from tfmcert.derivatives.counter import count
from tfmcert.errors import AssumptionError
from tfmcert.gate.acceptance import Signature
from tfmcert.gate.outcome import Finding
from tfmcert.grid.reading import read_grid
from tfmcert.measure.measurements.cost import COUNTS
from tfmcert.measure.record import Result
from tfmcert.measure.setting import Setting
from tfmcert.models.model import Model

WIDTH = 8
SETTING = Setting(
    model="toy:Toy", data="diabetes", label="diabetes", method="none", measurements=["counts"], contexts=1
)


class Network(nn.Module):
    def __init__(self, faults):
        super().__init__()
        self.faults, self.embed = faults, nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.register_buffer("unused", torch.zeros(10**5 if "weights" in faults else 1))

    def forward(self, X):
        hidden = self.embed(X[..., None])
        if "columns squared" in self.faults and X.shape[1] > 8:
            (hidden @ hidden.mT).sum()
        hidden = hidden.mean(1)
        for block in [*self.blocks] * (3 if "blocks" in self.faults else 1):
            hidden = block(hidden)
        while "value-dependent" in self.faults and hidden.std() > 0.01:
            hidden = hidden / 2
        while "waits" in self.faults and (hidden == hidden.flatten()[0]).all():
            hidden = self.blocks[0](hidden)
        return hidden


class Toy(RegressorMixin, BaseEstimator):
    """Attention from the queries to the context, in blocks of queries."""

    def __init__(self, faults=(), n_estimators=2, mode: Literal["plain", "cached", "disk_cache"] = "plain"):
        self.faults, self.n_estimators, self.mode = faults, n_estimators, mode

    @torch.inference_mode()
    def fit(self, X, y):
        if "few rows" in self.faults and len(X) > 100:
            raise ValueError("too many rows")
        self.network_ = _network(self.faults)
        self.X_, self.y_ = torch.tensor(X).float(), torch.tensor(y).float()
        self.keys_ = self.network_(self.X_) if self.mode == "cached" or "eager" in self.faults else None
        if "trifle" in self.faults:
            self.y_.mean()
        return self

    @torch.inference_mode()
    def predict(self, X):
        if "crash" in self.faults:
            raise SystemExit(0)
        step = len(X) if "no blocks" in self.faults else 70_000
        passes = self.n_estimators * (2 if "twice" in self.faults else 1)
        for _ in range(passes):
            answers = np.concatenate([self._block(X[start : start + step]) for start in range(0, len(X), step)])
        return answers

    def _block(self, X):
        keys = self.keys_ if self.mode == "cached" else self.network_(self.X_)
        queries = self.network_(torch.tensor(X).float())
        if "queries squared" in self.faults:
            (queries @ queries.T).sum()
        return ((queries @ keys.T).softmax(1) @ self.y_).tolist()


@cache
def _network(faults):
    return Network(faults)


@cache
def counts_of(*faults):
    return count_workloads(partial(Toy, faults))


def checks(old, new, setting=SETTING):
    sides = (Result(readings={"counts": counts.model_dump()}) for counts in (old, new))
    return {check.key.removeprefix("cost."): check for check in COUNTS.compare(*sides, setting)}


def test_the_same_code_has_ratios_of_exactly_one():
    again = count_workloads(Toy)
    assert again == counts_of()
    found = {key: (check.passed, check.value) for key, check in checks(counts_of(), again).items()}
    assert found == {"flops_ratio": (True, 1), "peak_ratio": (True, 1)}


def test_every_size_is_counted_by_default_and_with_the_cache_and_never_with_the_disk():
    assert list(counts_of().flops) == [
        *map(str, SIZES),
        *(f"{size}, mode='cached'" for size in SIZES),
        *(f"{size}, mode='cached', n_estimators=1" for size in SERVED),
    ]


def test_a_cache_is_found_inside_a_pipeline():
    counts = count_workloads(lambda: make_pipeline(StandardScaler(), Toy(("few rows", "queries squared"))))
    assert f"{SERVED[0]}, toy__mode='cached', toy__n_estimators=1" in counts.flops


def test_a_second_pass_doubles_the_operations_and_removing_it_halves_them():
    found = checks(counts_of(), counts_of("twice"))
    assert (found["flops_ratio"].passed, found["flops_ratio"].value, found["peak_ratio"].value) == (False, 2, 1)
    assert checks(counts_of("twice"), counts_of())["flops_ratio"].passed
    lenient = SETTING.model_copy(update={"drift": SETTING.drift.model_copy(update={"cost_ratio": 2})})
    assert checks(counts_of(), counts_of("twice"), lenient)["flops_ratio"].passed


def test_accepting_a_rise_accepts_no_other_though_the_largest_ratio_is_the_same():
    def signature(old, new):
        return Signature.of([Finding("toy", checks(counts_of(*old), counts_of(*new))["flops_ratio"])])

    accepted = str(signature((), ("twice",)))
    assert signature((), ("twice",)).matches(accepted)
    assert not signature(("blocks",), ("blocks", "twice")).matches(accepted)


@pytest.mark.parametrize(
    ("fault", "key", "workload", "module"),
    [
        ("blocks", "flops_ratio", "fitting with 32 rows", "in Network.blocks;"),
        ("eager", "flops_ratio", "fitting with 32 rows, 16 queries, 32 columns rose from 0 FLOP", "in Network;"),
        ("columns squared", "peak_ratio", "32 columns", "in Network;"),
        ("queries squared", "peak_ratio", "predicting with 32 rows, 4,096 queries", "outside any module"),
        ("no blocks", "peak_ratio", "262,144 queries, 2 columns, mode='cached'", "outside any module"),
        ("weights", "peak_ratio", "holding the weights", "in Network;"),
    ],
)
def test_a_failure_names_the_workload_and_the_module(fault, key, workload, module):
    check = checks(counts_of(), counts_of(fault))[key]
    assert not check.passed
    assert workload in check.message
    assert module in check.message


def test_a_size_that_would_take_too_much_memory_is_left_out():
    assert not any("65,536" in name for name in counts_of("queries squared").peak)


def test_a_trifle_in_a_phase_that_cost_nothing_passes():
    assert counts_of("trifle") != counts_of()
    assert all(check.passed and check.value < 1.02 for check in checks(counts_of(), counts_of("trifle")).values())


def test_a_workload_that_raises_fails_only_where_the_old_side_ran_it():
    refusing = counts_of("few rows")
    assert "512 rows" in checks(counts_of(), refusing)["workloads"].message
    assert not checks(counts_of(), refusing)["workloads"].passed
    assert all(check.passed for new in (refusing, counts_of()) for check in checks(refusing, new).values())


def test_an_estimator_that_runs_torch_and_finishes_nothing_has_no_counts():
    with pytest.raises(AssumptionError, match="cannot be counted, since it raises SystemExit"):
        counts_of("crash")


def test_an_estimator_without_torch_is_not_counted_and_fails_nothing():
    plain = count_workloads(Ridge)
    assert plain == Counts()
    for old, new in ((plain, plain), (plain, counts_of()), (counts_of(), plain)):
        assert all(c.passed and c.value is None and "not counted" in c.message for c in checks(old, new).values())


def test_an_estimator_that_now_raises_before_it_reaches_torch_fails():
    broken = count_workloads(partial(Ridge, alpha=-1))
    assert not checks(counts_of(), broken)["workloads"].passed
    assert "before it raised InvalidParameterError" in checks(broken, broken)["flops_ratio"].message


def never_dry(monkeypatch):
    monkeypatch.setattr(workloads, "count", lambda work, **_: count(work))


@pytest.mark.parametrize("fault", ["value-dependent", "waits"])
def test_a_network_whose_path_depends_on_its_activations_is_run_for_real(fault, monkeypatch):
    monkeypatch.setattr(workloads, "SERVED", SERVED[:2])
    found = count_workloads(partial(Toy, (fault,)))
    never_dry(monkeypatch)
    assert found == count_workloads(partial(Toy, (fault,)))


@pytest.mark.parametrize(
    ("name", "task", "cache"),
    [("tabicl-v2", "classification", "kv_cache=True"), ("tabpfn-v3", "regression", "fit_mode='fit_with_cache'")],
)
def test_a_package_has_the_same_counts_dry_and_for_real(name, task, cache, monkeypatch):
    monkeypatch.setattr(workloads, "SIZES", (Size(rows=40, columns=3),))
    monkeypatch.setattr(workloads, "SERVED", SERVED[:1])
    options = {"n_estimators": 2} | ({"inference_precision": "float32"} if name == "tabpfn-v3" else {})
    make = partial(Model(name, "miniature", task=task, options=options).estimator, default=True)
    were_dry = []
    monkeypatch.setattr(workloads, "count", lambda work, dry, **_: were_dry.append(dry) or count(work, dry=dry))
    found = count_workloads(make)
    assert were_dry[-1]
    assert [cache in name for name in found.flops] == [False, True, True]
    never_dry(monkeypatch)
    assert found == count_workloads(make)


def test_a_comparison_adds_counts_for_each_task_that_its_grid_does_not_count(grid):
    classifier = '{ name = "c", task = "classification", method = "black-box", datasets = ["synthetic_classes"] }'
    variants = f'variants = [{{ name = "a" }}, {{ name = "b", method = "sketch", stop_above = 0 }}, {classifier}]'
    settings = with_counts(read_grid(grid(variants)))
    assert [(s.variant, s.known_task, s.wanted) for s in settings[3:]] == [
        ("a counts", "regression", {"counts"}),
        ("c counts", "classification", {"counts"}),
    ]
    assert with_counts(settings) == settings


def test_counts_are_gated_against_a_baseline_and_shown(cli, grid, tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "SERVED", SERVED[:1])
    monkeypatch.syspath_prepend(tmp_path)
    source = f"import sys\ndef make():\n    return sys.modules[{__name__!r}].Toy(FAULTS)\nFAULTS = ()\n"
    (tmp_path / "counted_toy.py").write_text(source)
    path = grid(models=["counted_toy:make"], weights=None, method="none", measurements=["counts"], contexts=1)
    baseline = tmp_path / "baseline.json"
    assert cli("run", path, "--out", tmp_path / "old").code == 0
    assert cli("gate", tmp_path / "old", "--baseline", baseline, "--update-baseline").code == 0
    assert cli("gate", tmp_path / "old", "--baseline", baseline).code == 0
    monkeypatch.setattr("counted_toy.FAULTS", ("twice",))
    cli("run", path, "--out", tmp_path / "new")
    gated = cli("gate --json", tmp_path / "new", "--baseline", baseline)
    failed = {check["key"]: check["value"] for check in gated.json["settings"][0]["checks"] if not check["passed"]}
    assert (gated.code, failed) == (1, {"cost.flops_ratio": 2})
    cli("report", tmp_path / "new")
    assert "32 rows, 512 queries, 4 columns" in (tmp_path / "new" / "report.html").read_text()
