"""Scale one map's attention scores until each call has another map's entropy (appendix C.3)."""

from dataclasses import dataclass, replace
from math import exp

import torch
from scipy.optimize import brentq

from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import predictions_at
from tfmcert.errors import InputError
from tfmcert.measure.case import Case, Mapped, Provenance, Subject
from tfmcert.measure.declarations import DERIVATIVES, Figure, Option, SubjectKind, prefixed
from tfmcert.measure.options import Choices
from tfmcert.measure.subjects import Adapted, load_adapted
from tfmcert_suites.paper import interventions
from tfmcert_suites.paper.interventions import Scores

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


@dataclass
class Matched(Subject):
    """A model whose attention scores are scaled to the entropy that they have under other weights."""

    own: Adapted
    reference: Adapted

    def provenance(self) -> Provenance:
        own = self.own.provenance()
        return replace(own, options={**own.options, "match_entropy": self.reference.provenance().weights.model_dump()})

    def label_map(self, case: Case) -> Mapped:
        """The gains belong to these queries, so there are no held-out predictions."""
        own = self.own.label_map(case)
        scaled, match = match_entropy(own.g, own.labels, self.reference.label_map(case).g)
        return Mapped(scaled, own.labels, values=prefixed("entropy", match))


def _load(setting: Choices) -> Matched:
    return Matched(load_adapted(setting), load_adapted(setting.model_copy(update={"weights": setting[REFERENCE]})))


REFERENCE: Option[str | None] = Option(
    "match_entropy", str | None, None, "Other weights of the same size, whose attention entropy to match.", "weights"
)
MATCHED = SubjectKind(
    name="match_entropy",
    meaning="An adapted model with its attention scores scaled, call by call, to another's entropy.",
    claims=lambda setting: bool(setting[REFERENCE]),
    load=_load,
    methods=DERIVATIVES,
    options=(REFERENCE,),
    figures=(
        Figure("entropy_target", "attention entropy of the reference", "nats"),
        Figure("entropy_before", "attention entropy before scaling", "nats"),
        Figure("entropy_after", "attention entropy after scaling", "nats"),
        Figure("entropy_largest_gap", "largest gap in entropy of any call", "nats"),
        Figure("entropy_largest_gain", "largest gain on the scores", shown=False),
    ),
)
