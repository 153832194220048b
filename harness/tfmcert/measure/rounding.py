"""How far rounding alone can move what the gate compares, as it does between two processors.

Another processor's kernels change the last bit of early results, and a model may amplify that without limit: an
optimizer that stops short of convergence turns 1e-16 into 0.1. Changing the last bits of the inputs has the same
effect, so the subject is measured again on such inputs. A subject that does not amplify costs one more pass.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import issparse

from tfmcert.black_box.search import black_box_fingerprint
from tfmcert.certification.fingerprint import first_order_fingerprint
from tfmcert.derivatives.products import to_numpy
from tfmcert.errors import AssumptionError
from tfmcert.geometry.manifold import Array
from tfmcert.measure.case import Case, GivenRows
from tfmcert.measure.measurements.accuracy import ACCURACY
from tfmcert.measure.measurements.distribution import DISTRIBUTION
from tfmcert.measure.record import Result
from tfmcert.progress import silent

Moves = dict[str, float]
"""By the key of the gate's check, and in the unit of that check's value."""

DRAWS, MARGIN = 8, 2
"""The reach is `MARGIN` times the largest move in up to `DRAWS` draws."""
STABLE = 2**10
"""A model whose predictions move by fewer roundings than this does not amplify them."""
NEGLIGIBLE = 1e-7
"""A fingerprint keeps seven digits, so a smaller move needs no second draw."""


def with_rounding(result: Result, case: Case) -> Result:
    """Add `readings["rounding"]` to a result that has a fingerprint. An absent key excuses no drift."""
    if result.fingerprint is None:
        return result
    tables = {name: np.array(table, dtype=float) for name, table in result.fingerprint.model_dump().items()}
    reach: Moves = {}
    # A model that refuses the changed inputs keeps what the earlier draws showed.
    with suppress(AssumptionError):
        for moves in (_by_refitting if result.engine == "black-box" else _by_derivatives)(case, result, tables):
            reach |= {key: max(move, reach.get(key, 0.0)) for key, move in moves.items() if np.isfinite(move)}
    stored = {key: float(f"{MARGIN * move:.2g}") for key, move in reach.items()}
    return result.model_copy(update={"readings": result.readings | {"rounding": stored}})


def _by_derivatives(case: Case, result: Result, tables: dict[str, Array]) -> Iterator[Moves]:
    """The curvature is left out, since the noise floor already holds its rounding."""
    step = torch.finfo(case.y.dtype).eps
    for draw in range(DRAWS):
        labels = torch.as_tensor(_last_bits_changed(to_numpy(case.y), step, draw, whole_numbers=True)).to(case.y)
        predictions, sensitivities = first_order_fingerprint(case.g, case.y, labels)
        changes, sizes = (
            np.linalg.norm(part, axis=1) for part in (sensitivities - tables["sensitivities"], sensitivities)
        )
        moves = {
            "drift.predictions": float(np.abs(predictions - tables["predictions"]).max()),
            "drift.sensitivities": float(np.max(changes / np.where(sizes > 0, sizes, 1.0))),
        }
        yield moves
        if not draw and max(moves.values()) < max(STABLE * step, STABLE * NEGLIGIBLE):
            return


def _by_refitting(case: Case, result: Result, tables: dict[str, Array]) -> Iterator[Moves]:
    fit, labels = case.refitter, np.asarray(case.rows.labels)
    if not fit.is_classifier:
        labels = labels.astype(np.float64)
    observed, scale = fit(labels), 1.0 if fit.is_classifier else labels.std()
    # Lower precisions still accumulate in float32, which is where processors differ.
    is_float32 = result.precision not in (None, "float64") or np.array_equal(observed, observed.astype(np.float32))
    step = float(np.finfo(np.float32 if is_float32 else np.float64).eps)

    move = np.abs(fit.afresh(labels, partial(_features_changed, step=step, draw=0)) - observed).max() / scale
    if move < STABLE * step:
        # One rounding of the outputs may have hidden the move, and an entry of a fingerprint adds up to four fits.
        move = max(move, step * np.abs(observed).max() / scale)
        yield _of_fingerprint(tables, {name: np.full_like(table, 4 * move) for name, table in tables.items()})
        return
    # A draw takes four fits, so all of them together cost no more than the verdict did.
    for draw in range(min(DRAWS, case.setting.budget // 4)):
        twin = _with_features(case, partial(_features_changed, step=step, draw=draw))
        again = black_box_fingerprint(twin.refitter, labels)
        moves = _of_fingerprint(tables, {name: getattr(again, name) - table for name, table in tables.items()})
        yield moves | _of_held_out_rows(twin, result)
        if not draw and moves["drift.predictions"] < NEGLIGIBLE and moves["drift.effect"] < NEGLIGIBLE:
            return


def _of_fingerprint(tables: dict[str, Array], changes: dict[str, Array]) -> Moves:
    relative = {
        f"drift.{name}": float(np.linalg.norm(changes[name]) / size)
        for name in ("sensitivities", "curvature")
        if (size := np.linalg.norm(tables[name]))
    }
    return relative | {
        "drift.predictions": float(np.linalg.norm(changes["predictions"], axis=1).max()),
        # The effect is a root mean square of contrasts, which each move about as this one does.
        "drift.effect": float(np.sqrt(np.mean(changes["curvature"] ** 2))),
    }


def _of_held_out_rows(twin: Case, result: Result) -> Moves:
    again = Result().adding(ACCURACY.run(twin), ACCURACY)
    moves: Moves = {}
    if "quantiles" in result.readings and DISTRIBUTION.compare:
        again = again.adding(DISTRIBUTION.run(twin), DISTRIBUTION, DISTRIBUTION.readings)
        moves = {check.key: abs(check.value or 0.0) for check in DISTRIBUTION.compare(result, again, twin.setting)}
    for name in ("nmse", "log_loss"):
        if (old := result.figures.get(name)) and (new := again.figures.get(name)):
            moves[f"drift.{name}"] = max(new / old, old / new) - 1
    return moves


def _with_features(case: Case, change: Callable[[Any, Any], tuple[Any, Any]]) -> Case:
    if isinstance(case.rows, GivenRows):
        X, X_query = change(case.rows.X, case.rows.X_query)
        return replace(case, rows=replace(case.rows, X=X, X_query=X_query), progress=silent)
    twin = replace(case, progress=silent)
    twin.features = change(*case.features)
    return twin


def _features_changed(X: Any, X_query: Any, *, step: float, draw: int) -> tuple[Any, Any]:
    """Whole numbers may be codes, so they stay unless the table holds nothing else.

    The labels stay too: a tree breaks ties by their last bits, and yet gives the same answer on every processor.
    """
    numbers = X.select_dtypes("number") if isinstance(X, pd.DataFrame) else X.tocoo().data if issparse(X) else X
    try:
        is_whole = not (np.nan_to_num(np.asarray(numbers, dtype=np.float64), posinf=0, neginf=0) % 1).any()
    except (TypeError, ValueError):  # An array of objects may hold strings.
        return X, X_query

    def changed(table: Any) -> Any:
        if isinstance(table, pd.DataFrame):
            return table.apply(lambda column: changed(column.to_numpy()) if column.dtype.kind in kinds else column)
        if issparse(table):
            table = table.tocsr(copy=True)
            table.data = changed(table.data)
            return table
        values = np.asarray(table)
        return _last_bits_changed(values, step, draw, whole_numbers=is_whole) if values.dtype.kind in kinds else table

    kinds = "fiu" if is_whole else "f"
    return changed(X), changed(X_query)


def _last_bits_changed(values: Any, step: float, draw: int, *, whole_numbers: bool) -> Any:
    """Grow each value by one to four steps, chosen by a hash of the value so that equal values stay equal."""
    dtype = values.dtype if values.dtype.kind == "f" else np.dtype(np.float64)
    wide = values.astype(np.float64)
    multiplier = np.random.default_rng(draw).integers(2**64, dtype=np.uint64) | np.uint64(1)
    steps = 1 + (wide.view(np.uint64) * multiplier >> np.uint64(62))
    grown = wide * (1 + steps * max(step, float(np.finfo(dtype).eps)))
    return np.where(whole_numbers | (wide != wide.round()), grown, wide).astype(dtype)
