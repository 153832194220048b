"""Replace the attention scores by cached ones, in the forward pass itself (appendix C.4)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import predictions_at
from tfmcert.errors import InputError
from tfmcert.geometry.certificates import norm, ratio
from tfmcert.geometry.manifold import Array
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, Values, prefixed
from tfmcert_suites.paper.interventions import Scores, cache_scores, replaying, require_all_attention_intercepted

FRACTIONS = (0.25, 0.5, 0.75, 1.0)
PERMUTATIONS = 6


@dataclass(frozen=True)
class Patching:
    """A shift is the predictions' root mean square move, in standard deviations of the native ones over the queries."""

    replay_shift: float
    """With the scores of the same labels. Anything above rounding means that the replay is wrong."""
    shift: float
    """With the scores of a zero label vector, at every call."""
    permuted_shift: float
    """The same at six permutations of the labels, as in the paper's Table 5, with all their predictions pooled."""
    nmse_ratio: float
    """The error with those scores over the native error."""
    monotone: bool
    """Whether the shift grows all the way from the labels' own scores to those."""
    largest_single_shift: float
    """With those scores at one call only."""
    permutation_response: float
    """How far permuting the labels moves the predictions under cached scores, over how far it does natively."""
    interpolation: list[float]
    """The shift at each of `FRACTIONS`."""
    single_shifts: list[float]


def patch_scores(g: LabelFunction, y: torch.Tensor, error: Callable[[Array], float], seed: int = 0) -> Patching:
    """`error` scores a vector of predictions against the queries' true labels."""
    require_all_attention_intercepted(g, y)
    native = predictions_at(g, y)
    if len(native) < 2:
        raise InputError("a patch is measured against the spread of the predictions, so it needs 2 queries or more")
    own, zero = cache_scores(g, y), cache_scores(g, torch.zeros_like(y))

    def shift(cached: Sequence[Scores | None]) -> float:
        return ratio(norm(predictions_at(replaying(g, cached), y) - native), norm(native - native.mean()))

    path = [shift([a.towards(b, fraction) for a, b in zip(own, zero, strict=True)]) for fraction in FRACTIONS]
    singles = [shift([scores if other is scores else None for other in zero]) for scores in zero]
    stream = Stream(seed)
    permuted = [y[stream.permutation(len(y))] for _ in range(PERMUTATIONS)]
    frozen, blanked, free = (
        np.array([predictions_at(f, labels) - native for labels in permuted])
        for f in (replaying(g, own), replaying(g, zero), g)
    )
    return Patching(
        replay_shift=shift(own),
        shift=path[-1],
        permuted_shift=ratio(norm(blanked - free), norm(free + native - (free + native).mean())),
        nmse_ratio=ratio(error(predictions_at(replaying(g, zero), y)), error(native)),
        monotone=bool((np.diff(path) >= 0).all()),
        largest_single_shift=max(singles),
        permutation_response=ratio(norm(frozen), norm(free)),
        interpolation=path,
        single_shifts=singles,
    )


def _patch(case: Case) -> Values:
    g, truth = case.adapted, case.context.y_held_out[: case.setting.queries]
    found = patch_scores(g, case.y, lambda z: float(np.mean((g.to_raw(z) - truth) ** 2)), case.setting.seed)
    return prefixed("patch", found)


SHIFT = "deviations of the predictions"
MEASUREMENT = Measurement(
    name="attention-patch",
    meaning="Predictions under cached attention scores.",
    methods=DERIVATIVES,
    figures=(
        Figure("patch_shift", "shift under the scores of zero labels", SHIFT),
        Figure("patch_permuted_shift", "that shift at permuted labels", SHIFT),
        Figure("patch_replay_shift", "shift under the labels' own scores", SHIFT, shown=False),
        Figure("patch_largest_single_shift", "largest shift from patching one call", SHIFT),
        Figure("patch_nmse_ratio", "NMSE under the patch over the native one"),
        Figure("patch_monotone", "the fraction of contexts whose shift grows all the way", shown=False),
        Figure("patch_permutation_response", "response to permutations under cached scores over the native one"),
    ),
    run=_patch,
)
