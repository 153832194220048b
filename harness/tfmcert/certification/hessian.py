"""Exact Hessians for users, with a warning wherever a certification of them would be undecided."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tfmcert.certification.fingerprint import first_directions
from tfmcert.certification.finite_moves import require_no_hidden_interaction
from tfmcert.certification.floor import rounding_floor
from tfmcert.derivatives.audit import Audit, without_graph
from tfmcert.derivatives.engines import Engine, check_engine, compute_hessians
from tfmcert.derivatives.evaluation import LabelFunction, evaluate
from tfmcert.derivatives.memory import explaining_exhaustion, limited, require_room
from tfmcert.derivatives.products import as_labels, to_numpy
from tfmcert.errors import AssumptionError, TfmcertWarning
from tfmcert.geometry.certificates import norm
from tfmcert.geometry.manifold import Array, TangentSpace
from tfmcert.geometry.sketch import Seen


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


def hessian(
    g: LabelFunction,
    y: Any,
    engine: Engine = "auto",
    *,
    block_scores: bool = False,
    memory: int | None = None,
) -> torch.Tensor:
    """Return the Hessian of each of `g`'s predictions at the labels `y`, of shape (queries, n, n).

    `columns` is the paper's method. `one-pass` is several times faster, and checks its result against one plain
    product. `auto` is `one-pass`, falling back to `columns` with a warning. With `block_scores`, derivatives do
    not pass through attention scores. `memory` is a budget in bytes; the default is most of what is free.

    The map is audited as `certify` audits it, and a warning says why if the Hessian cannot be trusted.
    """
    check_engine(engine)
    labels = as_labels(y, g)
    with explaining_exhaustion(), limited(memory):
        require_room(g, labels, memory, dense=True)
        values = compute_hessians(g, labels, engine, block_scores=block_scores, memory=memory).values
        try:
            _audit(g, labels, None if block_scores else to_numpy(values))
        except AssumptionError as error:
            message = f"this Hessian may mislead: {explained(error, g, labels)}"
            warnings.warn(message, TfmcertWarning, stacklevel=2)
    return values


def _audit(g: LabelFunction, y: torch.Tensor, hessians: Array | None) -> None:
    """Blocked Hessians are not the map's derivatives, so without `hessians` plain products stand in for them."""
    audit = Audit(g, y, first_directions(TangentSpace(y)))
    mix = audit.check_gradients(len(audit.predictions))
    if hessians is None:
        audit.check_curvature(mix, audit.products(audit.labels, mix.weights, audit.directions))
        return
    products = hessians @ audit.directions
    audit.check_curvature(mix, mix.of(products))
    floors = np.array([rounding_floor(audit, query, norm(H)) for query, H in enumerate(hessians)])
    if all(np.array([Seen(audit.space, audit.directions, part).x_sep_lower for part in products]) <= floors):
        require_no_hidden_interaction(audit, floors)
