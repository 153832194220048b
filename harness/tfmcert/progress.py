"""How long work reports the fraction of it that is done."""

import time
from collections.abc import Callable

Progress = Callable[[float], None]
FIRST_SECONDS, LOG_SECONDS = 10, 60


def silent(fraction: float) -> None:
    """The default: report to nobody."""


def logged(say: Callable[[str], None], repeats: int = 0) -> Progress:
    """Says how long the work will take once its pace shows, and then now and then. It is followed by `repeats` more."""
    started = time.monotonic()
    due = float(FIRST_SECONDS)

    def report(fraction: float) -> None:
        nonlocal due
        if (elapsed := time.monotonic() - started) >= due and 0 < fraction < 1:
            due, left = elapsed + LOG_SECONDS, elapsed * ((1 + repeats) / fraction - 1)
            rounded = f"{left:.0f} s" if left < 120 else f"{left / 60:.0f} minutes"
            say(f"{fraction:.0%} done, and about {rounded} left{' for all the sides' * bool(repeats)}")

    return report


def between(progress: Progress, start: float, end: float) -> Progress:
    """The progress of one stage, which takes the whole from `start` to `end`."""
    return lambda fraction: progress(start + fraction * (end - start))


def part(progress: Progress, index: int, count: int) -> Progress:
    """The progress of one of `count` equal stages."""
    return between(progress, index / count, (index + 1) / count)
