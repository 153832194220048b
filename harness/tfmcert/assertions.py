"""What the pytest fixture asserts. It is the gate, on one context."""

import hashlib
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from tfmcert.black_box.refitting import Refitter
from tfmcert.derivatives.products import as_labels, to_numpy
from tfmcert.errors import InputError
from tfmcert.models.model import LabelMap
from tfmcert.runs.analyses import Case
from tfmcert.runs.black_box import measure_refitter
from tfmcert.runs.gate import Baselines, GateOutcome, gate, read_baseline, write_baseline
from tfmcert.runs.records import Inputs, Record, Result, Weights
from tfmcert.runs.results import Request, measure_map
from tfmcert.runs.settings import Setting, explain
from tfmcert.runs.storage import SettingRun
from tfmcert.runs.subjects import ALWAYS_RECORDED, packages_of, platform_of, weights_of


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
            write_baseline(outcome, path)
        else:
            # The file belongs to this test, so it is the baseline whatever its model was called.
            stored = [record for records in read_baseline(path).values() for record in records]
            baselines: Baselines = {(run.setting.model, run.setting.dataset): stored}
            _require(gate([run], baselines), f"if this is intended, rewrite {path} with pytest --tfmcert-update")


def _require(outcome: GateOutcome, advice: str = "") -> None:
    __tracebackhide__ = True
    if not outcome.passed:
        raise AssertionError("\n".join([*(setting.explain() for setting in outcome.settings), advice]).strip())


def _measure(subject: tuple[Any, ...], method: str | None, **limits: Any) -> SettingRun:
    if len(subject) == 1 and hasattr(subject[0], "labels"):
        subject = subject[0], subject[0].labels
    if len(subject) not in (2, 4):
        raise InputError("give a map from tfmcert.label_map, or (g, y), or (estimator, X, y, X_query)")
    first, is_estimator = subject[0], len(subject) == 4
    if method and (method == "black-box") != is_estimator:
        raise InputError("an estimator takes the method black-box, and a label map exact or sketch")
    model = first.model if isinstance(first, LabelMap) else None
    name = model.name if model else getattr(first, "__name__", type(first).__name__)
    try:
        given = {"method": method or ("black-box" if is_estimator else "exact"), **limits}
        setting = Setting(model=name, data="", label="the test's context", contexts=1, **given)
    except ValidationError as error:
        raise InputError(explain(error)) from error

    result, values = _black_box(setting, *subject) if is_estimator else _label_map(setting, *subject)
    inputs = Inputs(
        weights=weights_of(model) if model else Weights(kind="none", description="weights unknown"),
        packages=packages_of(model) if model else {package: metadata.version(package) for package in ALWAYS_RECORDED},
        platform=platform_of(model.device if model else "cpu"),
        context_digest=hashlib.sha256(values).hexdigest(),
        options={"method": setting.method},
    )
    return SettingRun(setting, [Record(model=name, dataset=setting.dataset, context=0, inputs=inputs, result=result)])


def _label_map(setting: Setting, g: Any, y: Any) -> tuple[Result, bytes]:
    """Standardized labels differ in their last bits between platforms, so their order stands for the data."""
    labels = as_labels(y, g)
    order = np.argsort(to_numpy(labels), kind="stable").astype("<i8")
    return measure_map(Case(g, labels, setting), Request())[0], order.tobytes()


def _black_box(setting: Setting, estimator: Any, X: Any, y: Any, X_query: Any) -> tuple[Result, bytes]:
    result = measure_refitter(Refitter(estimator, X, X_query), y, setting, Request())
    return result, np.argsort(np.asarray(y), kind="stable").astype("<i8").tobytes()
