"""The paper's 20 settings, each asserting nonzero A_T and X_sep and the thresholds of its grid."""

from pathlib import Path

import pytest

from tfmcert.errors import UnavailableError
from tfmcert.gate.judging import gate
from tfmcert.grid.reading import read_grid
from tfmcert.measure.pipeline import Bench, measure
from tfmcert.measure.setting import Setting, SettingRun

GRIDS = Path(__file__).parent.parent / "grids"


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    settings = read_grid(GRIDS / f"{metafunc.config.getoption('--tfmcert-suite')}.toml")
    metafunc.parametrize("setting", settings, ids=[f"{setting.model}-{setting.label}" for setting in settings])


@pytest.fixture(scope="module")
def bench() -> Bench:
    return Bench()


def test_setting(setting: Setting, bench: Bench, pytestconfig: pytest.Config) -> None:
    try:
        outcome = gate([SettingRun(setting, [*measure(setting, bench=bench)])])
    except UnavailableError as error:
        if pytestconfig.getoption("--tfmcert-require"):
            pytest.fail(str(error), pytrace=False)
        pytest.skip(str(error))
    if not outcome.passed:
        pytest.fail("\n".join(outcome.settings[0].explain()), pytrace=False)
