"""Two ways in which a correct Hessian misleads: half precision, and a scaling that was not declared."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.linalg import null_space
from torch.overrides import TorchFunctionMode

from tfmcert.derivatives.audit import without_graph
from tfmcert.derivatives.products import LabelFunction, evaluate
from tfmcert.errors import AssumptionError
from tfmcert.geometry.manifold import MIN_JOINT_LABELS, Array, TangentSpace
from tfmcert.geometry.scaling import free_rows
from tfmcert.geometry.seen import Seen


class _HalfWatcher(TorchFunctionMode):
    found: torch.dtype | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype in (torch.float16, torch.bfloat16):
            self.found = result.dtype
        return result


def half_precision(g: LabelFunction, y: torch.Tensor) -> str:
    """Return a clause that names a half-precision step of the map, or nothing if one pass meets none."""
    with without_graph(g, y), _HalfWatcher() as watcher:
        evaluate(g, y)
    if watcher.found is None:
        return ""
    name = str(watcher.found).removeprefix("torch.")
    return f"; the map casts to {name}, whose rounding can hide or distort curvature, so run it in float32"


def explained(error: AssumptionError, g: LabelFunction, y: torch.Tensor) -> str:
    """Return why a map is in doubt, with half precision named if it may be the cause."""
    try:
        return f"{error}{half_precision(g, y)}"
    except AssumptionError:  # the map cannot even be run
        return str(error)


def rests_on_extremes(seen: Seen, labels: Array, floor: float) -> bool:
    """Say whether a joint residual vanishes once the lowest and the highest labels are pinned, and not before."""
    free, rows = free_rows(labels, "min-max"), np.arange(len(labels))
    if len(free) < MIN_JOINT_LABELS or np.ptp(labels[free]) == 0:
        return False

    def left(moving: Any) -> float:
        """Bound X_sep on the `moving` rows, from the combinations of the directions that leave the others still."""
        still = null_space(np.delete(seen.directions, moving, axis=0))
        if still.shape[1] < 2:
            return np.nan
        directions, products = (seen.directions @ still)[moving], (seen.products @ still)[moving]
        return Seen(TangentSpace(labels[moving]), directions, products).x_sep_lower

    middle = labels[free].mean()
    with_one_end = (np.union1d(free, rows[end]) for end in (labels < middle, labels > middle))
    return left(free) <= floor and all(left(moving) > floor for moving in with_one_end)
