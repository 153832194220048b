"""The `tfmcert` fixture. This module loads in every pytest run, so it imports nothing heavy."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tfmcert.assertions import Assertions


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tfmcert")
    group.addoption("--tfmcert-update", action="store_true", help="write tfmcert baselines instead of comparing")
    group.addoption(
        "--tfmcert-suite",
        choices=["quick", "miniatures", "pretrained"],
        default="quick",
        help="which form of tfmcert_suites.models to run (default: quick, on the miniatures)",
    )
    group.addoption(
        "--tfmcert-require",
        action="store_true",
        help="fail, not skip, when a suite's weights or table cannot be had",
    )


@pytest.fixture
def tfmcert(request: pytest.FixtureRequest) -> "Assertions":
    """`assert_joint` and `assert_matches_baseline`, for a label map or an estimator.

    Baselines lie in `baselines/<test module>/` beside the test, and `--tfmcert-update` writes them.
    """
    from tfmcert.assertions import Assertions

    test = request.node.nodeid.partition("::")[2]
    return Assertions(_baseline_stem(request.path, test), update=request.config.getoption("--tfmcert-update"))


def _baseline_stem(module: Path, test: str) -> Path:
    from zlib import crc32

    safe = re.sub(r"[^a-z0-9_]+", "-", test.lower()).strip("-")[:100]
    unique = safe if safe == test else f"{safe}-{crc32(test.encode()):08x}"
    return module.parent / "baselines" / module.stem / unique
