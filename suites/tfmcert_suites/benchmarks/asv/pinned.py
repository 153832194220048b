"""The model that a benchmark runs. Each of asv's environments holds one release of one model package."""

import os
from importlib import metadata
from typing import Any

PIN = "TFMCERT_BENCHMARK_PIN"
"""Names the release that an environment is meant to run, as in `tabicl==2.2.0`."""
MODELS = {"tabicl": "tabicl-v2", "tabpfn": "tabpfn-v3", "tabdpt": "tabdpt-v{minor}"}


def pinned_model(**arguments: Any) -> Any:
    """Random weights at miniature size, which every release of every package can build."""
    package, _, pinned = os.environ[PIN].partition("==")
    # Each matrix entry is a separate `pip install`, and a later one can move an earlier one's pin.
    if (installed := metadata.version(package)) != pinned:
        raise AssertionError(f"this environment is meant to run {package} {pinned}, and has {installed}")

    from tfmcert.models.model import Model

    return Model(MODELS[package].format(minor=".".join(pinned.split(".")[:2])), "untrained", **arguments)
