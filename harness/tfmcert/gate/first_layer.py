"""Where a change enters a prediction: before the network, in a named block, or after it."""

import base64
from dataclasses import dataclass, field

import numpy as np

from tfmcert.measure.measurements.layers import PREDICTIONS, PROJECTIONS, distance
from tfmcert.measure.record import Result

MOVED = 2e-5
"""A relative change. Float32 rounding on another processor stays well under it."""
TENSOR_MOVED, NAMED_TENSORS = 1e-6, 5
BEFORE, AFTER, UNALIGNED = "before the network", "after the network", "cannot align"


@dataclass(frozen=True)
class Location:
    place: str | None
    """A module's name, or BEFORE, AFTER or UNALIGNED. None if the prediction did not move."""
    sentence: str
    depths: dict[str, float] = field(default_factory=dict)
    """The relative drift of what enters the network, of each module's output, and of the predictions."""
    tensors: dict[str, float] = field(default_factory=dict)
    """The relative change of each weight tensor that moved, the largest first."""

    def explain(self) -> list[str]:
        lines = [self.sentence]
        if self.place and self.depths:
            width = max(map(len, self.depths))
            lines += [f"  {name:<{width}}  {drift:.2g}" for name, drift in _abridged(self.depths).items()]
        return [*lines, self.on_tensors] if self.tensors else lines

    @property
    def on_tensors(self) -> str:
        most = ", ".join(f"{name} ({change:.2g})" for name, change in list(self.tensors.items())[:NAMED_TENSORS])
        return f"weight tensors that moved: {len(self.tensors)}, by relative change {most}"


def locate(old: Result, new: Result) -> Location | None:
    """None unless both sides have readings."""
    if not (old.readings.get("layers") and new.readings.get("layers")):
        return None
    then, now, tensors = _points(old), _points(new), _moved_tensors(old, new)
    if list(then) != list(now):
        odd = next((point for point in (*then, *now) if (point in then) != (point in now)), None)
        cause = f"only one side runs {_name(odd) or 'the network as a whole'}" if odd else "they run in another order"
        return Location(UNALIGNED, f"cannot align the two sides' layers: {cause}", {}, tensors)
    points = list(now)
    drifts = {point: distance(then[point], now[point]) for point in points if then[point][0] == now[point][0]}
    depths = {
        "input" if point == points[0] else _name(point) or "output": drift
        for point, drift in drifts.items()
        if point == points[0] or (now[point][0] and not point.startswith("in"))
    }
    # An inner module may be handed a further tensor, such as a mask, and still do the same.
    resized = {point for point in points if point not in drifts and (point == points[0] or not point.startswith("in"))}
    first = next((point for point in points if point in resized or not drifts.get(point, 0.0) <= MOVED), None)
    if first is None:
        return Location(None, "no layer's output moved on the observed labels", depths, tensors)
    if first in resized and first not in (points[0], PREDICTIONS):
        cause = f"the output of {_name(first) or 'the network'} has another size"
        return Location(UNALIGNED, f"cannot align the two sides' layers: {cause}", depths, tensors)
    return Location(*_place(first, points), depths, tensors)


def _place(first: str, points: list[str]) -> tuple[str, str]:
    if first == points[0]:
        return BEFORE, f"the change is {BEFORE}: what enters it differs"
    if first == PREDICTIONS:
        return AFTER, f"the change is {AFTER}: its output is the same, and the predictions are not"
    previous, name = points[points.index(first) - 1], _name(first)
    if previous == f"in {name}".strip():
        return name or "the network", f"the change begins in {name or 'the network'}"
    # It lies in the code between two readings, which is that of the innermost module running at the time.
    earlier = points[: points.index(first)]
    running = [_name(p) for p in earlier if p.startswith("in") and f"out {_name(p)}".strip() not in earlier]
    holder = running[-1] if running else ""
    between = f"before {name}" if first.startswith("in") else f"after {_name(previous)}"
    return (
        holder or "the network",
        f"the change begins in the own code or weights of {holder or 'the network'}, {between}",
    )


def _name(point: str) -> str:
    return point if point == PREDICTIONS else point.partition(" ")[2]


def _points(result: Result) -> dict[str, list[float]]:
    points: dict[str, list[float]] = {}
    last: list[float] = []
    for point, reading in result.readings["layers"].items():
        points[point] = last = [np.nan if value is None else value for value in reading] or last
    return points


def _moved_tensors(old: Result, new: Result) -> dict[str, float]:
    then, now, norms = old.readings.get("tensors"), new.readings.get("tensors"), new.details.get("tensor_norms")
    if not (then and now and norms) or then["layout"] != now["layout"]:
        return {}
    first, second = (
        np.frombuffer(base64.b64decode(side["sums"]), "<f4").reshape(-1, PROJECTIONS) for side in (then, now)
    )
    moves, sizes = (np.sqrt(np.mean(np.square(sums, dtype=float), axis=1)) for sums in (second - first, first))
    # A tensor that has become zero is measured by its size before.
    changes = {
        name: move / (norm or size)
        for (name, norm), move, size in zip(norms.items(), moves, sizes, strict=True)
        if move
    }
    return {
        name: float(changes[name])
        for name in sorted(changes, key=lambda name: -changes[name])
        if changes[name] > TENSOR_MOVED
    }


def _abridged(depths: dict[str, float], around: int = 4) -> dict[str, float]:
    """The two ends, and the depths about the first that moved."""
    names = list(depths)
    onset = next((index for index, name in enumerate(names) if depths[name] > MOVED), 0)
    return {name: depths[name] for name in (names[0], *names[max(0, onset - 1) : onset + around], names[-1])}
