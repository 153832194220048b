"""`python -m tfmcert_suites.studies.null_trials`: the black-box tests on maps that must not be called joint."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import typer

import tfmcert
from tfmcert_suites.studies.markdown import print_header, print_row


def _through(dtype: torch.dtype) -> Callable[[Any], Any]:
    return lambda values: torch.as_tensor(values).to(dtype).double().numpy()


ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "float64": lambda values: values,
    "float32": _through(torch.float32),
    "bfloat16": _through(torch.bfloat16),
    "two decimals": lambda values: np.round(values, 2),
}
PLACES = ("raw output", "standardized output", "one of two members", "each of four members")
OFFSETS = (0.0, 3.0, 1e2, 1e4, 1e9)
JITTERS = (0.0, 0.0, 1e-8, 1e-4, 1e-2)


@dataclass
class NullMap:
    """Fixed weights on the labels, or on squashed labels, with the output rounded and then jittered."""

    weights: Any
    separable: bool
    precision: str
    place: str
    jitter: float
    generator: np.random.Generator

    def fit(self, X: Any, y: Any) -> None:
        self.y = y

    def predict(self, X: Any) -> Any:
        mean, spread, rounded = self.y.mean(), self.y.std(), ROUNDINGS[self.precision]
        z = (self.y - mean) / spread
        members = self.weights @ (np.tanh(z) if self.separable else z)
        if self.place == "raw output":
            output = rounded(mean + spread * members[0])
        elif self.place == "standardized output":
            output = mean + spread * rounded(members[0])
        elif self.place == "one of two members":
            output = mean + spread * (rounded(members[0]) + members[1]) / 2
        else:
            output = np.array([0.37, 0.29, 0.21, 0.13]) @ rounded(mean + spread * members)
        return output + self.jitter * spread * self.generator.standard_normal(output.shape)


@dataclass(frozen=True)
class Trial:
    seed: int
    precision: str
    separable: bool
    verdict: str

    @property
    def is_false(self) -> bool:
        return self.verdict == "joint" or (self.verdict == "nonlinear" and not self.separable)


def trial(seed: int) -> Trial:
    generator = np.random.default_rng(seed)
    rows, queries = generator.choice([12, 40, 200]), generator.choice([1, 4, 16])
    null = NullMap(
        weights=generator.normal(size=(4, queries, rows)) / rows**0.5 * generator.choice([0.1, 1.0]),
        separable=bool(generator.integers(2)),
        precision=str(generator.choice(list(ROUNDINGS))),
        place=str(generator.choice(PLACES)),
        jitter=generator.choice(JITTERS),
        generator=generator,
    )
    y = (generator.choice(OFFSETS) + generator.normal(size=rows)) * generator.choice([1.0, 50.0])
    found = tfmcert.certify_estimator(null, np.zeros((rows, 1)), y, np.zeros((queries, 1)), seed=seed)
    return Trial(seed, null.precision, null.separable, found.verdict)


def main(trials: int = 1000) -> None:
    results = [trial(seed) for seed in range(trials)]
    print_header("rounding", "trials", "false verdicts", "none-found", "nonlinear, rightly", "undecided")
    for precision in ROUNDINGS:
        group = [result for result in results if result.precision == precision]
        right = Counter(result.verdict for result in group if not result.is_false)
        counts = right["none-found"], right["nonlinear"], right["undecided"]
        print_row([precision, len(group), len(group) - right.total(), *counts])


if __name__ == "__main__":
    typer.run(main)
