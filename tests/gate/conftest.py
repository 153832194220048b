"""Sides made by hand, whose contracts can be checked by eye."""

import tomllib

import pytest

from tfmcert.compare.measuring import Measured
from tfmcert.measure.record import Inputs, Record, Result, Weights
from tfmcert.measure.setting import Setting, SettingRun

INPUTS = Inputs(
    weights=Weights(kind="file", description="file a"),
    packages={"p": "1"},
    platform="here",
    context_digest="0",
    options={"method": "none"},
)


def _reading(status="holds", at=0.0, size=None, kind="gap", **more):
    """`at` is where its outputs lie, or None if it has none."""
    reading = {"status": status, "inputs": "case"}
    if at is not None and status in ("holds", "broken", "known"):
        reading |= {"outputs": [at, at + 1, at + 2, at + 3], "leeway": 1e-4}
    if status in ("broken", "known"):
        reading["failure"] = {"kind": kind, "size": size}
    return {key: value for key, value in (reading | more).items() if value is not None}


@pytest.fixture
def reading():
    return _reading


@pytest.fixture
def side():
    """A side with these contracts beside a plain one that holds. `grid` is TOML, and `about` adds to the outcomes."""

    def make(contracts=None, label="side", grid="", about=None, figures=None, data="t", **options):
        readings = {"tables/plain": _reading()} | (contracts or {})
        outcomes = {name: {"detail": ""} | (about or {}).get(name, {}) for name in readings}
        result = Result(
            figures=figures or {}, readings={"contracts": readings}, details={"contract_outcomes": outcomes}
        )
        inputs = INPUTS.model_copy(update={"options": INPUTS.options | options})
        record = Record(model="m", dataset="t", context=0, inputs=inputs, result=result)
        fields = {"method": "none", "measurements": ["accuracy"], "contexts": 1} | tomllib.loads(grid)
        return Measured(label, [SettingRun(Setting(model="m", data=data, label="t", **fields), [record])])

    return make
