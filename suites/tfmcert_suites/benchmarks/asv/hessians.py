"""The speed, memory and accuracy of the derivatives."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from .pinned import pinned_model

ROWS, QUERIES, PRODUCTS = 64, 4, 8
MANY_ROWS = 384
"""Enough for a graph to show beside the interpreter's own memory."""


def label_map(rows: int = ROWS) -> Any:
    from tfmcert.data.contexts import draw_context
    from tfmcert.data.sources import load_table

    context = draw_context(load_table("diabetes"), rows, QUERIES)
    return pinned_model().label_map(context.X, context.y, context.X_query)


def _fastest(work: Callable[[], object], repeats: int) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(seconds() for _ in range(repeats))


def _products(g: Any, route: str, count: int) -> Callable[[], object]:
    """The `recomputed` route is the fused one under half the budget that its whole graph needs."""
    import torch

    from tfmcert.derivatives import memory
    from tfmcert.derivatives.products import Derivatives

    is_tight = route == "recomputed"
    with memory.limited(memory.estimate(g, g.labels).footprint.needed(2) // 2 if is_tight else None):
        derivatives = Derivatives(g, g.labels, fused=route != "plain")
    if derivatives.is_recomputing != is_tight:
        raise AssertionError(f"the {route} route was not the one taken")
    operator = derivatives.hessian_operator(derivatives.only(0))
    return lambda: operator @ torch.eye(len(g.labels), count)


class _Case:
    timeout = 600
    version = "2"
    """Raise it when the shared case changes: asv hashes only a benchmark's own source."""


class _Figures(_Case):
    unit = "seconds"

    def setup_cache(self) -> dict[str, float]:
        """One process measures them all, since starting one costs more than any of them."""
        import tfmcert
        from tfmcert.certification.validation import validate

        g = label_map()
        figures = {route: _fastest(_products(g, route, PRODUCTS), repeats=3) / PRODUCTS for route in Product.params}
        sketch = partial(tfmcert.certify, g, g.labels, "sketch")
        return figures | {
            "one-pass": _fastest(partial(tfmcert.hessian, g, g.labels, "one-pass"), repeats=2),
            "columns": _fastest(partial(tfmcert.hessian, g, g.labels, "columns"), repeats=1),
            "verdict": _fastest(partial(sketch, stop_above=0), repeats=2),
            "shares": _fastest(sketch, repeats=1),
            "validation": validate(g, g.labels).median_error,
        }


class Hessian(_Figures):
    """All four queries' exact Hessians."""

    params = ("one-pass", "columns")
    param_names = ("engine",)

    def track_seconds(self, figures: dict[str, float], engine: str) -> float:
        return figures[engine]


class Product(_Figures):
    """One Hessian product: `plain` is what `columns` repeats, and `fused` is the sketch's."""

    params = ("plain", "fused", "recomputed")
    param_names = ("engine",)

    def track_seconds(self, figures: dict[str, float], engine: str) -> float:
        return figures[engine]


class Sketch(_Figures):
    """A whole certification, with its audit."""

    params = ("verdict", "shares")
    param_names = ("goal",)

    def track_seconds(self, figures: dict[str, float], goal: str) -> float:
        return figures[goal]


class Validation(_Figures):
    """Eager Hessian products against central differences of the native-kernel gradient."""

    unit = "relative error"

    def track_median_error(self, figures: dict[str, float]) -> float:
        return figures["validation"]


class Memory(_Case):
    """The whole process: for the exact Hessians, and for two products on a larger context by either route."""

    params = ("one-pass", "fused", "recomputed")
    param_names = ("engine",)

    def peakmem_process(self, engine: str) -> None:
        import tfmcert

        if engine == "one-pass":
            g = label_map()
            tfmcert.hessian(g, g.labels, "one-pass")
        else:
            _products(label_map(MANY_ROWS), engine, 2)()
