"""Scale one map's attention scores until each call has another map's entropy (appendix C.3)."""

from dataclasses import dataclass
from math import exp

import torch
from scipy.optimize import brentq

from tfmcert.derivatives import interventions
from tfmcert.derivatives.interventions import Scores
from tfmcert.derivatives.products import LabelFunction, predictions_at
from tfmcert.errors import InputError

LOG_GAINS = (-8.0, 16.0)
"""The range searched. Scores that are all equal have the same entropy at every gain."""


@dataclass(frozen=True)
class EntropyMatch:
    """Entropies are in nats, averaged over a call's rows and then over the calls."""

    target: float
    before: float
    after: float
    largest_gap: float
    """Of any one call after scaling. Unless it is small, the comparison is not a matched one."""
    largest_gain: float


def entropy(scores: Scores, gain: float = 1.0) -> float:
    return float(torch.special.entr(scores.weights(gain)).sum(-1).mean())


def match_entropy(g: LabelFunction, y: torch.Tensor, reference: LabelFunction) -> tuple[LabelFunction, EntropyMatch]:
    """The calls are matched in order within one forward pass, since each gain changes the later calls' scores."""
    interventions.require_all_attention_intercepted(g, y)
    own, wanted = interventions.cache_scores(g, y), interventions.cache_scores(reference, y)
    if [scores.key.shape for scores in own] != [scores.key.shape for scores in wanted]:
        raise InputError(
            "entropy is matched call by call, so both weights must be of one size; "
            "random-miniature goes with miniature, and random with pretrained"
        )
    targets, gains, reached = [entropy(scores) for scores in wanted], [], []

    def fit(call: int, scores: Scores, value: torch.Tensor) -> torch.Tensor:
        gains.append(_gain_for(scores, targets[call]))
        reached.append(entropy(scores, gains[-1]))
        return interventions.native_attention(scores, value, gains[-1])

    predictions_at(interventions.rewired(g, fit), y)
    return interventions.with_gains(g, gains), EntropyMatch(
        target=sum(targets) / len(own),
        before=sum(map(entropy, own)) / len(own),
        after=sum(reached) / len(own),
        largest_gap=max(abs(got - target) for got, target in zip(reached, targets, strict=True)),
        largest_gain=max(gains),
    )


def _gain_for(scores: Scores, target: float) -> float:
    """Entropy falls as the gain rises."""

    def excess(log_gain: float) -> float:
        return entropy(scores, exp(log_gain)) - target

    low, high = LOG_GAINS
    if excess(high) >= 0:
        return exp(high)
    return exp(low if excess(low) <= 0 else brentq(excess, low, high, xtol=1e-3))
