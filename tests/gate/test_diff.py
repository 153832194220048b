"""What is new, worse, moved, missing, shared or fixed, from one side to the next."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from tfmcert.compare.steps import step
from tfmcert.gate.judging import gate
from tfmcert.quality.result import Quality, Score

HOLDS, REFUSED, SKIPPED, UNDECIDED = ({"status": s} for s in ("holds", "refused", "skipped", "undecided"))
CRASH, FORMAT_2 = dict(status="broken", at=None, kind="KeyError"), dict(inputs=None, failure=None)


def gap(size, status="broken", **more):
    return dict(status=status, size=size, **more)


def quality(verdict):
    return Quality([Score("regression", "CRPS", verdict, 0.1, (0.0, 0.2), f"it is {verdict}", 9)], 0.02, 9)


@pytest.fixture
def between(side, reading):
    """The exit code and the change of one contract. None stands for a side that lacks it."""

    def judge(old, new, name="a", **options):
        found = step(*(side({} if one is None else {name: reading(**one)}) for one in (old, new)), **options)
        return found.exit_code, next((f.check.change for f in found.outcome.checks if f.check.name == name), None)

    return judge


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (HOLDS, HOLDS, (0, None)),
        (HOLDS, dict(at=9e-5), (0, None)),
        (HOLDS, dict(at=2e-4), (1, "moved")),
        (HOLDS, dict(at=2e-4, leeway=1.0), (1, "moved")),
        (HOLDS, dict(outputs=[None] * 4), (1, "moved")),
        (HOLDS, dict(at=5, inputs="another"), (0, "not compared")),
        (HOLDS, gap(0.5), (1, "new")),
        (HOLDS, gap(0.5, "known"), (1, "new")),
        (HOLDS, REFUSED, (1, "new")),
        (HOLDS, SKIPPED, (1, "missing")),
        (HOLDS, None, (1, "missing")),
        (gap(0.5), None, (1, "missing")),
        (HOLDS, UNDECIDED, (3, None)),
        (UNDECIDED, UNDECIDED, (3, None)),
        (UNDECIDED, HOLDS, (3, None)),
        (UNDECIDED, None, (1, "missing")),
        (None, HOLDS, (0, "not compared")),
        (None, gap(0.5), (1, "new")),
        (None, gap(0.5, "known"), (0, "not compared")),
        (REFUSED, REFUSED, (0, None)),
        (REFUSED, CRASH, (1, "new")),
        (REFUSED, HOLDS, (0, "fixed")),
        (CRASH, REFUSED, (0, "fixed")),
        (CRASH, CRASH, (0, "shared")),
        (CRASH, CRASH | {"kind": "IndexError"}, (1, "worse")),
        (CRASH, gap(0.5), (1, "worse")),
        (gap(0.5), dict(at=3), (0, "fixed")),
        (gap(0.5), REFUSED, (1, "new")),
        (gap(0.5), gap(0.501), (0, "shared")),
        (gap(0.5), gap(0.6), (1, "worse")),
        (gap(0.5), gap(None), (1, "worse")),
        (gap(0.5, "known"), gap(10, "known"), (1, "worse")),
        (gap(0.5, "known"), gap(0.5, "known", at=1), (1, "moved")),
        (gap(0.001, kind="not finite", at=None), gap(0.002, kind="not finite", at=None), (1, "worse")),
    ],
)
def test_one_contract_from_side_to_side(between, old, new, expected):
    assert between(old, new) == expected


@pytest.mark.parametrize("name", ["pairs/a+b", "search"])
def test_a_planned_case_may_come_and_go_but_not_come_broken(between, name):
    assert between(HOLDS, None, name) == between(HOLDS, SKIPPED, name) == (0, "not compared")
    assert between(None, gap(0.5), name) == (1, "new")


def test_a_new_case_with_a_shared_cause_is_shared(side, reading):
    both, about = {"a": reading("broken", size=1)}, {"pairs/a+b": {"finding": "a"}}
    new = both | {"pairs/a+b": reading("broken", size=1)}
    assert step(side(both), side(new, about=about)).exit_code == 0
    assert step(side(), side(new, about=about)).exit_code == 1


def test_contracts_that_were_not_asked_for_are_not_missing(side, reading):
    old = side({"a/1": reading(), "b/1": reading()})
    assert [f.check.name for f in step(old, side(only_contracts=["tables", "b"])).failures] == ["b/1"]


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        (HOLDS, None, 0),
        (HOLDS, dict(at=5), 0),
        (HOLDS, dict(at=5, as_format_2=True), 1),
        (HOLDS, REFUSED, 1),
        (gap(1, "known", leeway=1), gap(1, "known", as_format_2=True), 0),
        (gap(1, "known", leeway=1), gap(20, "known", as_format_2=True), 1),
    ],
)
def test_against_format_2(side, reading, old, new, code):
    before = side({"tables/plain": reading(**FORMAT_2), "a": reading(**old | FORMAT_2)})
    after = side({"tables/plain": reading(as_format_2=True)} | ({"a": reading(**new)} if new else {}))
    assert gate(after.run, before.baselines).exit_code == code


def test_sides_with_no_case_in_common_are_not_compared(side, reading):
    assert step(side(), side({"tables/plain": reading(inputs="another")})).exit_code == 3


def test_nothing_passes_where_nothing_held(side, reading):
    crashed = side({"tables/plain": reading(**CRASH), "a": reading("skipped")})
    assert [step(*sides).exit_code for sides in ((crashed, crashed), (crashed, side()))] == [3, 3]
    (finding,) = step(side({"a": reading()}), crashed).outcome.findings
    assert (finding.check.name, finding.check.undecided, len(finding.others)) == ("tables/plain", False, 1)


def test_a_baseline_excuses_no_failure_of_the_runs_own(side, reading):
    broken = side({"a": reading("broken", size=1)})
    short = side(grid="thresholds.max_nmse = 1", figures={"nmse": 2})
    for one in broken, short:
        assert (step(one, one).exit_code, gate(one.run, one.baselines).exit_code) == (0, 1)


@pytest.mark.parametrize(("old", "new", "change"), [(2, 2, "shared"), (2, 3, "worse"), (1, 2, "new"), (2, 1, "fixed")])
def test_a_threshold_from_side_to_side(side, old, new, change):
    found = step(*(side(grid="thresholds.max_nmse = 1.5", figures={"nmse": nmse}) for nmse in (old, new)))
    (check,) = (f.check for f in found.outcome.checks if f.check.key == "thresholds.max_nmse")
    assert (check.change, check.passed) == (change, change in ("shared", "fixed"))


def test_after_retraining_outputs_may_move_and_the_quality_decides(between, side):
    def code(old, new, verdict="no-worse"):
        return between(old, new, retrained=True, quality=verdict and quality(verdict))[0]

    verdicts = "better", "no-worse", "worse", "undecided", None
    assert [code(HOLDS, dict(at=1), verdict) for verdict in verdicts] == [0, 0, 1, 3, 3]
    assert [code(HOLDS, new, "better") for new in (gap(0.5), REFUSED, None)] == [1, 1, 1]
    assert [code(gap(0.5), gap(size, at=1)) for size in (0.8, 10)] == [0, 1]
    old, new = side(figures={"nmse": 1}), side(figures={"nmse": 2})
    assert step(old, new, quality=quality("better")).exit_code == 1
    assert step(old, new, retrained=True, quality=quality("better")).exit_code == 0


def test_an_unfinished_side_is_no_regression_and_a_crashed_one_is(side):
    (part,) = side().run
    crashed = part.records[0].model_copy(update={"result": None, "inputs": None, "error": "KeyError"})
    sides = (replace(side(), run=[replace(part, records=[record])]) for record in (None, crashed))
    assert [step(side(), new).exit_code for new in sides] == [3, 1]


HUBER = """
models = ["sklearn.linear_model:HuberRegressor"]
datasets = ["diabetes"]
method = "black-box"
rows = 48
contexts = 1
budget = 24
"""


def test_rounding_on_another_processor_is_not_blamed_on_the_model(cli, tmp_path):
    (grid := tmp_path / "grid.toml").write_text(HUBER)
    here, there = tmp_path / "here", tmp_path / "there"
    cli("run", grid, "--out", here)
    command = [sys.executable, "-m", "tfmcert", "run", grid, "--out", there]
    subprocess.run(command, env=os.environ | {"OPENBLAS_CORETYPE": "Sandybridge"}, check=True, capture_output=True)
    old, new = (json.loads(next(run.glob("records/*")).read_text()) for run in (there, here))
    if old["inputs"]["kernels"] == new["inputs"]["kernels"]:
        pytest.skip("this BLAS has no other kernels to choose")

    gated = cli("gate", here, "--baseline", there)
    assert gated.code == 3, gated.out
    assert "rounding alone" in gated.out
    assert "measure both sides on one machine" in gated.out
    assert "What differs: the kernels" in gated.out
    cli("gate", here, "--update-baseline --baseline", own := tmp_path / "baseline.json")
    # On one machine a small change decides, and on two a large one still does.
    for alpha, baseline in (1e-2, own), (1e4, there):
        cli("run", grid, "--out", here, f"--set estimator.alpha={alpha}")
        assert cli("gate", here, "--baseline", baseline).code == 1


def test_loading_what_the_old_side_saved_is_judged_anew_at_each_step(side, reading):
    def changes(old, new):
        outcome = step(*(side(status and {"upgrade/pickled": reading(status, None)}) for status in (old, new))).outcome
        return outcome.exit_code, [f.check.change for f in outcome.checks if f.check.change]

    assert changes(None, "holds") == changes("holds", None) == (0, [])
    assert changes(None, "broken") == changes("broken", "broken") == (1, ["new"])
    assert changes("holds", "skipped") == (0, ["not compared"])


def test_sides_that_were_given_different_tables_do_not_pass(side, reading):
    old, new = (side({"data/plain": reading(inputs=digest)}) for digest in "ab")
    assert [step(old, other).exit_code for other in (old, new)] == [0, 3]


def test_a_cause_that_is_gone_with_its_failure_is_not_missing(side, reading):
    causes = {"asked": reading("broken"), "found": reading("broken", cause_only=True)}
    assert [finding.check.name for finding in step(side(causes), side()).failures] == ["asked"]


@pytest.mark.parametrize(("status", "code"), [("known", 0), ("refused", 0), ("broken", 1)])
def test_a_row_of_other_choices_is_judged_alone(side, reading, status, code):
    assert step(side({"pairs/1": reading()}), side({"pairs/1": reading(status, inputs="less")})).exit_code == code
