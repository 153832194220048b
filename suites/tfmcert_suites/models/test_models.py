"""The paper's 20 settings, each asserting nonzero A_T and X_sep and the thresholds of its grid."""

from pathlib import Path

import pytest

from tfmcert.errors import UnavailableError
from tfmcert.runs.gate import GateOutcome, gate
from tfmcert.runs.grid import read_grid
from tfmcert.runs.results import Request
from tfmcert.runs.settings import Setting
from tfmcert.runs.storage import SettingRun
from tfmcert.runs.unit import Bench, Unit, context_for, table_for

GRIDS = Path(__file__).parent.parent / "grids"


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    settings = read_grid(GRIDS / f"{metafunc.config.getoption('--tfmcert-suite')}.toml")
    metafunc.parametrize("setting", settings, ids=[f"{setting.model}-{setting.label}" for setting in settings])


@pytest.fixture(scope="module")
def bench() -> Bench:
    return Bench()


def measure(setting: Setting, bench: Bench) -> GateOutcome:
    table = table_for(setting)
    units = [Unit(setting, index, context_for(table, setting, index)) for index in range(setting.contexts)]
    return gate([SettingRun(setting, [bench.do(unit, Request()).record for unit in units])])


def test_setting(setting: Setting, bench: Bench, pytestconfig: pytest.Config) -> None:
    try:
        outcome = measure(setting, bench)
    except UnavailableError as error:
        if pytestconfig.getoption("--tfmcert-require"):
            pytest.fail(str(error), pytrace=False)
        pytest.skip(str(error))
    if not outcome.passed:
        pytest.fail(outcome.settings[0].explain(), pytrace=False)
