"""The gate's decisions, on records small enough to check by eye."""

from math import inf, nan

import pytest

from tfmcert.gate.differences import differences
from tfmcert.gate.drift import check_drift
from tfmcert.gate.judging import gate
from tfmcert.gate.requirements import check_thresholds
from tfmcert.measure.catalogue import averaged
from tfmcert.measure.checks import bound
from tfmcert.measure.options import Drift, Thresholds
from tfmcert.measure.record import Inputs, Operators, Record, Result, Weights
from tfmcert.measure.setting import Setting, SettingRun
from tfmcert.store.baselines import read_baseline, write_baseline

OPERATORS = {"predictions": [[1.0], [2.0]], "sensitivities": [[3.0, 4.0], [0.0, 1.0]], "curvature": [[6, 8], [0, 2]]}
OPTIONS = {"method": "exact", "rows": 8, "queries": 2, "seed": 0}
INPUTS = Inputs(
    weights=Weights(kind="file", description="file a"),
    packages={"p": "1"},
    platform="here",
    context_digest="0",
    options=OPTIONS,
    processor="chip",
    kernels="wide",
    unknown=[],
)


def result(verdict="joint", engine="one-pass", figures=None, **operators):
    fingerprint = Operators(**OPERATORS | operators)
    return Result(
        verdict=verdict,
        reason="why",
        engine=engine,
        precision="float32",
        figures=figures or {"a_t": 1},
        fingerprint=fingerprint,
    )


def record(found=None, model="m", context=0, **inputs):
    changed = INPUTS.model_copy(update=inputs)
    return Record(model=model, dataset="t", context=context, inputs=changed, result=found or result())


def part(records, model="m", **options):
    return SettingRun(Setting(model=model, data="t", label="t", contexts=len(records), **options), records)


def failures(checks):
    return [check.message for check in checks if not check.passed]


def against(old, new, **tolerances):
    """The checks after the first, which is that the run is complete."""
    return gate([part(new, drift=tolerances)], {("m", "t"): old}).settings[0].checks[1:]


def drift(old, new, **tolerances):
    return {check.key.removeprefix("drift."): check for check in check_drift(Drift(**tolerances), [old], [new])}


def test_a_bound_includes_its_limit():
    assert [bound("x", "x", value, "at least", 1).passed for value in (0.9, 1, 1.1)] == [False, True, True]
    assert [bound("x", "x", value, "at most", 1).passed for value in (0.9, 1, 1.1)] == [True, True, False]
    assert not any(
        bound("x", "x", v, side, 1).passed for v in (None, nan, inf, -inf) for side in ("at least", "at most")
    )


def test_means_over_contexts():
    figures = [{"a": 1, "b": 1, "x_sep_share_error": 3}, {"a": 2, "x_sep_share_error": 4}]
    assert averaged([result(figures=one) for one in figures]) == {"a": 1.5, "b": None, "x_sep_share_error": 2.5}


@pytest.mark.parametrize(
    ("thresholds", "passing", "failing"),
    [
        ({"min_effect": 0.2}, {"effect": 0.2}, {"effect": 0.1}),
        ({"min_attention_drop": 0.0}, {"attention_x_sep_drop": 0.1}, {"attention_x_sep_drop": -0.1}),
        ({"max_nmse": 0.5}, {"nmse": 0.5}, {"nmse": 0.6}),
        ({"max_nmse_over_ridge": 0.8}, {"nmse": 0.4, "ridge_nmse": 0.5}, {"nmse": 0.4, "ridge_nmse": 0.4}),
        ({"max_nmse_over_ridge": 0.8}, {"nmse": 0, "ridge_nmse": 0.5}, {"nmse": 0, "ridge_nmse": 0}),
        ({"max_nmse_over_ridge": 0.8}, {"nmse": 0, "ridge_nmse": 0.5}, {"ridge_nmse": 0.5}),
        ({"at_least": {"ls": 0.5}}, {"ls": 0.6}, {"ls": 0.4}),
        ({"at_most": {"ls": 0.5}}, {"ls": 0.4}, {"ls": 0.6}),
        ({"validation": True}, {"validation_passed": 1}, {"validation_passed": 0.99}),
    ],
)
def test_thresholds(thresholds, passing, failing):
    def passed(figures):
        return [check.passed for check in check_thresholds(Thresholds(**thresholds), [result(figures=figures)])]

    assert (passed(passing), passed(failing), passed({"another": 1})) == ([True], [False], [False])


def test_a_required_verdict_holds_in_every_context():
    def short(required, *verdicts):
        return failures(check_thresholds(Thresholds(verdict=required), list(map(result, verdicts))))

    assert short("joint", "joint") == short("nonlinear", "joint", "nonlinear") == []
    assert short("joint", "joint", "nonlinear") == [
        "the verdict is nonlinear in 1 of 2 contexts (why); it must be joint"
    ]
    assert short("nonlinear", "none-found")


def test_drift_is_that_of_the_worst_query_in_the_worst_context():
    moved = result(predictions=[[1.0], [2.5]], sensitivities=[[3, 4], [0, 4]], curvature=[[3, 4], [0, 2]])
    checks = list(against([record(), record()], [record(), record(moved)]))
    assert [check.value for check in checks] == [None, 0.5, 0.75, 0.5]
    assert [check.passed for check in checks] == [True, False, False, False]


def test_a_zero_operator_has_not_drifted():
    assert drift(result(curvature=[[0, 0]]), result(curvature=[[0, 0]]))["curvature"].value == 0


@pytest.mark.parametrize("rows", [[[6, 8]], [[6, 8], [0]], [[6, 8], [0, None]], [], [[6, 8, 0], [0, 2, 0]]])
def test_a_damaged_fingerprint_fails(rows):
    assert not drift(result(), result(curvature=rows))["curvature"].passed
    assert not drift(result(curvature=[]), result(curvature=rows))["curvature"].passed


def test_a_missing_fingerprint_fails():
    bare = Result(verdict="joint", reason="")
    assert not drift(result(), bare)["predictions"].passed
    assert not drift(bare, result())["predictions"].passed


@pytest.mark.parametrize(
    ("verdict", "engine", "figures", "curvature"),
    [
        ("joint", "one-pass", {"floor": 1}, 5 / 10),
        ("nonlinear", "one-pass", {"floor": 1}, 5 / 10),
        ("none-found", "one-pass", {"floor": 4.9}, 5 / 10),
        ("none-found", "one-pass", {"floor": 5}, 0),
        ("joint", "sketch", {"floor": 5}, 0),
        ("none-found", "one-pass", None, 5 / 10),
        ("joint", "black-box", {"floor": 1}, 5 / 104**0.5),
        ("nonlinear", "black-box", {"floor": 1}, 5 / 104**0.5),
        ("nonlinear", "black-box", {"floor": 3}, 0),
        ("joint", "black-box", {"floor": 3}, 5 / 104**0.5),
        ("nonlinear", "black-box", None, 5 / 104**0.5),
    ],
)
def test_only_a_change_within_the_floor_is_rounding(verdict, engine, figures, curvature):
    moved = {"curvature": [[3, 4], [0, 2]], "sensitivities": [[-6, -8], [0, 1]]}
    found = drift(result(verdict, engine, figures), result(verdict, engine, figures, **moved))
    assert found["curvature"].value == pytest.approx(curvature)
    assert found["sensitivities"].value == pytest.approx(15 / 101**0.5 if engine == "black-box" else 1.5)


def test_a_changed_verdict_fails():
    checks = against([record(), record()], [record(), record(result("nonlinear"))])
    assert failures(checks) == ["the verdict moved from joint to nonlinear in 1 of 2 contexts"]


@pytest.mark.parametrize(("stored", "moved", "passes"), [(1, False, True), (1, True, False), (2, False, False)])
def test_a_black_box_verdict_of_format_1_may_move_if_no_response_did(stored, moved, passes):
    old = record(result("joint", "black-box")).model_copy(update={"format": stored})
    new = record(result("nonlinear", "black-box", **{"curvature": [[0, 0], [0, 2]]} if moved else {}))
    assert against([old], [new])[0].passed == passes


def test_without_a_verdict_the_error_is_still_compared():
    def passes(**figures):
        old, new = (
            record(Result(figures={k: v[side] for k, v in figures.items()}), options={"method": "none"})
            for side in (0, 1)
        )
        return [check.passed for check in against([old], [new])]

    assert (passes(nmse=(0.5, 0.5)), passes(nmse=(0.5, 1)), passes(log_loss=(0, 0))) == ([True], [False], [True])


def test_differences_are_between_the_same_contexts_and_of_known_things():
    first, second = record(), record(context=1, context_digest="1")
    assert differences([first, second], [second]).changes == []
    found = differences([first], [record(packages={"p": "unknown"}, unknown=["code"])])
    assert (found.changes, "code" in found.unknown) == ([], True)


def test_summary_drift():
    def between(old, new):
        return drift(result(figures=old), result(figures=new), summary_only=True)

    found = between({"x_sep_share": 0.5, "nmse": 0.4}, {"x_sep_share": 0.25, "nmse": 0.5})
    assert failures(found.values()) == [
        "the change in X_sep share is 0.25 (from 0.5 to 0.25); it must be at most 0.1",
        "the relative rise in NMSE is 0.25 (from 0.4 to 0.5); it must be at most 0.1",
    ]
    assert not failures(between({"effect": 0.5, "nmse": 0.4}, {"effect": 0.55, "nmse": 0.1}).values())
    for figure in ("a_t_share", "x_sep_share", "effect", "nmse"):
        assert failures(between({figure: 0.5}, None).values())
        assert failures(between(None, {figure: 0.5}).values())


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"options": OPTIONS | {"method": "sketch"}}, None),
        ({"options": OPTIONS | {"method": "black-box"}}, "only one of them is black-box"),
        ({"options": OPTIONS | {"rows": 9}}, "rows changed from 8 to 9"),
        ({"options": OPTIONS | {"queries": 1}}, "queries changed from 2 to 1"),
        ({"context_digest": "1"}, "the data changed"),
    ],
)
def test_only_the_same_context_is_compared(inputs, cause):
    expected = [f"context 0 cannot be compared with the baseline's: {cause}"] if cause else []
    assert failures(against([record()], [record(**inputs)])) == expected


def test_contexts_are_compared_one_for_one():
    assert failures(against([record()], [record()] * 2)) == ["the baseline has 1 contexts and this run has 2"]


def test_differences_are_named_once():
    weights = Weights(kind="pretrained", description="pretrained", sha256="a" * 64)
    new, failed = record(weights=weights, packages={"p": "2"}), Record(model="m", dataset="t", context=0)
    assert differences([failed, record(), record(), record(), record()], [new, failed, new, new]).changes == [
        "weights: file a -> pretrained, sha256 aaaaaaaaaa",
        "package p: 1 -> 2",
    ]


@pytest.mark.parametrize(
    ("broken", "fault"),
    [
        (None, "has not been run to the end"),
        (Record(model="m", dataset="t", context=0, error="no weights"), "failed: no weights"),
        (record().model_copy(update={"inputs": None}), "failed: None"),
        (record(result("undecided")), "is undecided: why"),
        (record(result(figures={"a_t": inf})), "has NaN for a_t"),
        (record(result(figures={"a_t": None})), "has NaN for a_t"),
        (record(result().model_copy(update={"figures": {}})), "has no figures"),
        (record(result().model_copy(update={"fingerprint": None})), "has no figures"),
        (record(result(predictions=[[1], [inf]])), "has NaN in its fingerprint"),
        (record(result(predictions=[[1], [None]])), "has NaN in its fingerprint"),
    ],
)
def test_a_fault_on_either_side_fails_alone(broken, fault):
    good, bad = [record()] * 3, [broken, record(), broken]
    (candidate,) = gate([part(bad, thresholds={"max_nmse": 0})], {("m", "t"): good}).settings
    assert failures(candidate.checks) == [f"context 0, 2 {fault}"]
    (baseline,) = gate([part(good)], {("m", "t"): bad}).settings
    assert failures(baseline.checks) == [f"in the baseline, context 0, 2 {fault}"]


def test_a_failure_speaks_of_the_baseline_only_when_there_is_one_to_compare():
    def last_line(current, baselines):
        (setting,) = gate([part([current])], baselines).settings
        return setting.explain()[-1].strip()

    undecided, unloaded = record(result("undecided")), Record(model="m", dataset="t", context=0, error="no weights")
    same, other = {("m", "t"): [record()]}, {("m", "t"): [record(platform="there")]}
    assert last_line(undecided, None) == "context 0 is undecided: why"
    assert last_line(unloaded, same) == "context 0 failed: no weights"
    assert last_line(undecided, same).endswith("the same as the baseline's")
    assert last_line(undecided, other) == "differs from the baseline in platform: there -> here"


def test_every_setting_of_the_baseline_is_needed_unless_the_run_chooses():
    baselines = {("m", "t"): [record()], ("old", "t"): [record()], ("old", "u"): [record()]}

    def failed(*parts):
        return [setting.name for setting in gate(list(parts), baselines).settings if setting.failures]

    assert failed(part([record()])) == ["old on t", "old on u"]
    assert failed(part([record()], "new", drift={"against": "m"})) == []
    assert failed(part([record()], "new", drift={"against": "old"})) == ["old on u"]
    assert failed(part([record()], "new")) == ["new on t", "m on t", "old on t", "old on u"]
    assert not gate([]).passed
    assert not gate([part([record()])], {}).passed


def test_one_failing_setting_fails_the_gate():
    good, bad = part([record()]), part([None], "other")
    assert [gate(run).passed for run in ([good], [good, bad], [bad, good])] == [True, False, False]


def test_a_model_to_compare_against_must_be_in_the_baseline():
    outcome = gate([part([record()], "new", drift={"against": "odl"})], {("old", "t"): [record()]})
    assert failures(outcome.settings[0].checks) == ["the baseline has no odl on this table; its models are old"]


def test_a_baseline_keeps_what_is_compared(tmp_path):
    path, records = tmp_path / "baseline.json", [record(context=1), record()]
    timed = [one.model_copy(update={"seconds": 9.0}) for one in records]
    write_baseline(timed, path)
    assert read_baseline(path) == {("m", "t"): records[::-1]}
