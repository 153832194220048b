"""How long work reports the fraction of it that is done."""

from collections.abc import Callable

Progress = Callable[[float], None]


def silent(fraction: float) -> None:
    """The default: report to nobody."""


def between(progress: Progress, start: float, end: float) -> Progress:
    """The progress of one stage, which takes the whole from `start` to `end`."""
    return lambda fraction: progress(start + fraction * (end - start))


def part(progress: Progress, index: int, count: int) -> Progress:
    """The progress of one of `count` equal stages."""
    return between(progress, index / count, (index + 1) / count)
