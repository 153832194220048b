"""`python -m tfmcert_suites.studies.derivative_nulls`: `certify` on ill-conditioned null maps, and on faint ones."""

import random
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch
import typer

import tfmcert
from tfmcert_controls import affine, faint, separable, standardized
from tfmcert_controls.hazards import HAZARDS, IllConditioned
from tfmcert_suites.studies.markdown import print_header, print_row

ROUTES: dict[str, dict[str, Any]] = {
    "exact": {"method": "exact"},
    "sketch": {"method": "sketch", "products": 8},
    "sketch to a verdict": {"method": "sketch", "products": 12, "stop_above": 0, "scaling": "standard"},
}
WIDTHS, ROWS = (torch.float32, torch.float64), (6, 12, 24, 48)


@dataclass(frozen=True)
class Trial:
    seed: int
    hazard: str
    kind: str
    verdict: str

    @property
    def is_false(self) -> bool:
        return self.verdict == "joint" or (self.verdict == "nonlinear" and self.kind == "affine")


def _labels(rows: int, seed: int, dtype: torch.dtype, shape: str = "gaussian") -> torch.Tensor:
    values = torch.randn(rows, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    shapes = {"gaussian": values, "heavy-tailed": values**3, "tied": values.argsort() % 3}
    return standardized(shapes[shape]).to(dtype)


def trial(seed: int, rows: Sequence[int] = ROWS) -> Trial:
    draw, hazard = random.Random(seed), list(HAZARDS)[seed % len(HAZARDS)]
    shape = draw.choice(["gaussian", "gaussian", "heavy-tailed", "tied"])
    y = _labels(draw.choice(rows), seed, draw.choice(WIDTHS), shape)
    build, severity, strength = draw.choice([affine, separable]), draw.random(), draw.choice([0, 0, 0.1, 10])
    controls = [replace(build(y, seed + query), scale=10.0 ** draw.randint(-3, 3)) for query in range(2)]
    maps = [
        IllConditioned(control.extended(strength, seed) if strength else control, hazard, severity, seed)
        for control in controls[: draw.choice([1, 1, 1, 2])]
    ]
    found = tfmcert.certify(lambda v: torch.stack([g(v) for g in maps]), y, **draw.choice(list(ROUTES.values())))
    return Trial(seed, hazard, controls[0].kind, found.verdict)


def swallowed(seed: int) -> Trial:
    """The hardest corner of `trial`: tied labels, and an offset that leaves a small term hardly any of their digits."""
    draw, hazard = random.Random(seed + 7), "offset in a small term"
    dtype, rows = draw.choice(WIDTHS), draw.choice([12, 24, 48, 256])
    y, severity = _labels(rows, seed, dtype, "tied"), 1 - draw.uniform(0, 0.2 if dtype == torch.float32 else 0.09)
    control = draw.choice([affine, separable])(y, seed).extended(10.0, seed)
    route = draw.choice([route for route in ROUTES.values() if route["method"] == "sketch"])
    found = tfmcert.certify(IllConditioned(control, hazard, severity, seed), y, **route)
    return Trial(seed, hazard, control.kind, found.verdict)


def faintest(seed: int, dtype: torch.dtype, route: dict[str, Any]) -> float:
    """Return X_sep over the gradient's norm for the faintest interaction found, in steps of half a decade."""
    y, found = _labels(24, seed, dtype), float("nan")
    for exponent in range(4 if dtype == torch.float32 else 20, 40):
        control = faint(y, 10 ** (-exponent / 2), seed)
        if tfmcert.certify(control, y, **route).verdict != "joint":
            break
        unit = tfmcert.certificates(faint(y, 1.0, seed).hessian(), y).x_sep  # a faint one is under its rounding
        found = 10 ** (-exponent / 2) * unit / float(control.gradient().norm())
    return found


def main(trials: int = 5000, first: int = 10_000, faint_trials: int = 5, hardest: bool = False, rows: int = 0) -> None:
    warnings.simplefilter("ignore", tfmcert.TfmcertWarning)  # an engine that falls back is no verdict
    seeds = range(first, first + trials)
    results = [swallowed(seed) if hardest else trial(seed, [rows] if rows else ROWS) for seed in seeds]
    print_header("hazard", "trials", "false verdicts", "none-found", "nonlinear, rightly", "undecided")
    for hazard in (*dict.fromkeys(result.hazard for result in results), "all"):
        group = [result for result in results if hazard in (result.hazard, "all")]
        right = Counter(result.verdict for result in group if not result.is_false)
        counts = right["none-found"], right["nonlinear"], right["undecided"]
        print_row([hazard, len(group), len(group) - right.total(), *counts])
    print("\nSeeds of false verdicts:", [result.seed for result in results if result.is_false], end="\n\n")
    if faint_trials:
        print_header("faintest X_sep / gradient found, median", "float32", "float64")
        for name, route in ROUTES.items():
            print_row([name, *(median(faintest(s, dtype, route) for s in range(faint_trials)) for dtype in WIDTHS)])


if __name__ == "__main__":
    typer.run(main)
