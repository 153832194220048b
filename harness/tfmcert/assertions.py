"""What the pytest fixture asserts. It is the pipeline and the gate, on one context."""

import re
import warnings
from pathlib import Path
from typing import Any

from tfmcert.derivatives.products import as_labels, to_numpy
from tfmcert.errors import InputError, TfmcertWarning
from tfmcert.gate.diff import ROUNDING
from tfmcert.gate.judging import gate
from tfmcert.gate.outcome import GateOutcome
from tfmcert.measure.case import GivenRows, Subject
from tfmcert.measure.pipeline import Bench, measure
from tfmcert.measure.setting import Baselines, Setting, SettingRun
from tfmcert.measure.subjects import Adapted, Bare, GivenMap
from tfmcert.models.model import LabelMap
from tfmcert.report.text import one_line
from tfmcert.store.baselines import read_baseline, write_baseline


class Assertions:
    """The subject of an assertion is given in one of three ways:

    - `g`, a map from `tfmcert.label_map`;
    - `g, y`, any label map with its standardized labels;
    - `estimator, X, y, X_query`, tested as a black box.
    """

    def __init__(self, baseline_stem: Path, *, update: bool) -> None:
        self._stem, self._update = baseline_stem, update
        self._used: set[Path] = set()

    def assert_joint(self, *subject: Any, method: str | None = None, **thresholds: Any) -> None:
        """The verdict is `joint`, and any `thresholds` of a grid file, such as `min_x_sep_share`, are met."""
        __tracebackhide__ = True
        run = _measure(subject, method, thresholds={"verdict": "joint", **thresholds})
        _require(gate([run]))

    def assert_matches_baseline(self, *subject: Any, name: str = "", method: str | None = None, **drift: Any) -> None:
        """Predictions, sensitivities and curvature are as stored. `drift` takes a grid file's tolerances.

        `name` tells several baselines of one test apart.
        """
        __tracebackhide__ = True
        if not re.fullmatch(r"[\w-]*", name):
            raise InputError(f"a baseline's name takes letters, digits, - and _, not {name!r}")
        path = self._stem.with_name(".".join(filter(None, [self._stem.name, name, "json"])))
        if path in self._used:
            raise InputError("this test compares with a baseline twice; give each comparison its own name=")
        self._used.add(path)
        if not self._update and not path.exists():
            raise AssertionError(f"there is no baseline at {path}; write it with pytest --tfmcert-update")
        run = _measure(subject, method, drift=drift)
        if self._update:
            _require(outcome := gate([run]))
            write_baseline(outcome.records, path)
        else:
            # The file belongs to this test, so it is the baseline whatever its model was called.
            stored = [record for records in read_baseline(path).values() for record in records]
            baselines: Baselines = {(run.setting.model, run.setting.dataset): stored}
            _require(gate([run], baselines), f"if this is intended, rewrite {path} with pytest --tfmcert-update")


def _require(outcome: GateOutcome, advice: str = "") -> None:
    __tracebackhide__ = True
    if not outcome.passed:
        if any(finding.check.cause == ROUNDING for finding in outcome.failures):
            advice = "write the baseline on this machine from the good code, so that both sides round alike"
        lines = [*(line for setting in outcome.settings for line in setting.explain()), advice]
        raise AssertionError("\n".join(map(one_line, lines)).strip())


def _measure(given: tuple[Any, ...], method: str | None, **limits: Any) -> SettingRun:
    if len(given) == 1 and hasattr(given[0], "labels"):
        given = given[0], given[0].labels
    if len(given) not in (2, 4):
        raise InputError("give a map from tfmcert.label_map, or (g, y), or (estimator, X, y, X_query)")
    first, is_estimator = given[0], len(given) == 4
    if method == "none" or (method and (method == "black-box") != is_estimator):
        raise InputError("an estimator takes the method black-box, and a label map exact or sketch")
    subject, rows = (Bare(first, {}), GivenRows.of_estimator(*given[1:])) if is_estimator else _label_map(*given)
    setting = Setting.of(
        model=first.model.name if isinstance(first, LabelMap) else getattr(first, "__name__", type(first).__name__),
        data="",
        label="the test's context",
        contexts=1,
        task=subject.task,
        method=method or ("black-box" if is_estimator else "exact"),
        **limits,
    )
    (record,) = measure(setting, bench=Bench(subject), contexts={0: rows})
    for warning in record.warnings:
        warnings.warn(warning, TfmcertWarning, stacklevel=3)
    return SettingRun(setting, [record])


def _label_map(g: Any, y: Any) -> tuple[Subject, GivenRows]:
    labels = as_labels(y, g)
    if isinstance(g, LabelMap):
        return GivenMap(g, labels, Adapted(g.model)), GivenRows(to_numpy(labels), features_digest=g.features_digest)
    return GivenMap(g, labels), GivenRows(to_numpy(labels))
