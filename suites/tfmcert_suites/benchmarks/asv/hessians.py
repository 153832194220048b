"""What asv tracks across commits and package versions. Each environment holds one model package."""

import os
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

PIN = "TFMCERT_BENCHMARK_PIN"
"""Names the release that an environment is meant to run, as in `tabicl==2.2.0`."""
MODELS = {"tabicl": "tabicl-v2", "tabpfn": "tabpfn-v3", "tabdpt": "tabdpt-v{minor}"}
ROWS, QUERIES, PRODUCTS = 64, 4, 8


def label_map() -> Any:
    """Random weights at miniature size, which every release of every package can build."""
    package, _, pinned = os.environ[PIN].partition("==")
    # Each matrix entry is a separate `pip install`, and a later one can move an earlier one's pin.
    if (installed := metadata.version(package)) != pinned:
        raise AssertionError(f"this environment is meant to run {package} {pinned}, and has {installed}")

    from tfmcert.data.contexts import draw_context
    from tfmcert.data.sources import load_table
    from tfmcert.models.model import Model

    model = Model(MODELS[package].format(minor=".".join(pinned.split(".")[:2])), "untrained")
    context = draw_context(load_table("diabetes"), ROWS, QUERIES)
    return model.label_map(context.X, context.y, context.X_query)


def _fastest(work: Callable[[], object], repeats: int) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(seconds() for _ in range(repeats))


class _Case:
    timeout = 600
    version = "1"
    """Raise it when the shared case changes: asv hashes only a benchmark's own source."""

    def setup(self, *_: str) -> None:
        self.g = label_map()


class Hessian(_Case):
    """All four queries' exact Hessians."""

    params = ("one-pass", "columns")
    param_names = ("engine",)
    unit = "seconds"

    def _compute(self, engine: Any) -> None:
        import tfmcert

        tfmcert.hessian(self.g, self.g.labels, engine)

    def track_seconds(self, engine: str) -> float:
        return _fastest(lambda: self._compute(engine), repeats=2 if engine == "one-pass" else 1)

    def peakmem_process(self, engine: str) -> None:
        self._compute(engine)


class Product(_Case):
    """One Hessian product: `plain` is what `columns` repeats, and `fused` is the sketch's."""

    params = ("plain", "fused")
    param_names = ("engine",)
    unit = "seconds"

    def track_seconds(self, engine: str) -> float:
        import torch

        from tfmcert.derivatives.products import Derivatives

        derivatives = Derivatives(self.g, self.g.labels, fused=engine == "fused")
        operator = derivatives.hessian_operator(derivatives.only(0))
        return _fastest(lambda: operator @ torch.eye(ROWS, PRODUCTS), repeats=3) / PRODUCTS


class Validation(_Case):
    """Eager Hessian products against central differences of the native-kernel gradient."""

    unit = "relative error"

    def track_median_error(self) -> float:
        from tfmcert.certification.validation import validate

        return validate(self.g, self.g.labels).median_error
