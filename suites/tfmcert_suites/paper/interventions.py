"""Changes to what a label map computes inside: its attention scores, and its normalization statistics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tfmcert.derivatives.attention import EagerAttention, attention_weights
from tfmcert.derivatives.evaluation import LabelFunction, evaluate, evaluate_with_graph, strict_arithmetic
from tfmcert.errors import AssumptionError


@dataclass(frozen=True)
class Scores:
    """One attention call's scores, kept as their two factors, which are far smaller."""

    query: torch.Tensor
    key: torch.Tensor
    mask: torch.Tensor | None
    scale: float

    def weights(self, gain: float = 1.0) -> torch.Tensor:
        return attention_weights(self.query, self.key, self.mask, gain * self.scale)

    def towards(self, other: "Scores", fraction: float) -> "Scores":
        """(1 - fraction) times these scores plus `fraction` times the other's."""
        query = torch.cat([(1 - fraction) * self.query, fraction * other.query], dim=-1)
        return Scores(query, torch.cat([self.key, other.key], dim=-1), self.mask, self.scale)


Rewiring = Callable[[int, Scores, torch.Tensor], torch.Tensor]
"""An attention call's number, its scores and its values, to its output."""


class _Rewired(EagerAttention):
    def __init__(self, rule: Rewiring) -> None:
        super().__init__()
        self._rule = rule

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
    ) -> torch.Tensor:
        return self._rule(self.calls - 1, Scores(query, key, mask, scale), value)


def rewired(g: LabelFunction, rule: Rewiring) -> LabelFunction:
    """`g` with every attention call made by `rule`."""

    def predict(labels: torch.Tensor) -> torch.Tensor:
        with _Rewired(rule):
            return g(labels)

    return predict


def native_attention(scores: Scores, value: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
    """Through torch's function again, where the engines intercept it as they do any model's."""
    return F.scaled_dot_product_attention(scores.query, scores.key, value, scores.mask, scale=gain * scores.scale)


def cache_scores(g: LabelFunction, labels: torch.Tensor) -> list[Scores]:
    """The scores of every attention call at `labels`, in the order of the calls."""
    cached: list[Scores] = []

    def remember(call: int, scores: Scores, value: torch.Tensor) -> torch.Tensor:
        mask = None if scores.mask is None else scores.mask.detach().clone()
        cached.append(Scores(scores.query.detach().clone(), scores.key.detach().clone(), mask, scores.scale))
        return native_attention(scores, value)

    with strict_arithmetic(), torch.no_grad():
        evaluate(rewired(g, remember), labels)
    if not cached:
        raise AssumptionError("the map makes no call to torch.nn.functional.scaled_dot_product_attention")
    return cached


def require_all_attention_intercepted(g: LabelFunction, labels: torch.Tensor) -> None:
    """Attention that an intervention cannot see would go on following the labels."""
    with strict_arithmetic():
        with EagerAttention(block_scores=True) as attention:
            predictions = evaluate_with_graph(g, labels.detach().requires_grad_(), may_be_flat=True)
        attention.require_twice_differentiable(predictions)


def replaying(g: LabelFunction, cached: Sequence[Scores | None]) -> LabelFunction:
    """`g` with each call's scores replaced by the cached ones. A call whose entry is None computes its own."""

    def replay(call: int, scores: Scores, value: torch.Tensor) -> torch.Tensor:
        if call >= len(cached):
            raise AssumptionError("the number of attention calls depends on the labels")
        return (cached[call] or scores).weights() @ value

    return rewired(g, replay)


def with_gains(g: LabelFunction, gains: Sequence[float]) -> LabelFunction:
    """`g` with each call's scores multiplied by its gain."""
    return rewired(g, lambda call, scores, value: native_attention(scores, value, gains[call]))


class _BlockedStatistics(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (_layer_norm_at_fixed_statistics if func is F.layer_norm else func)(*args, **(kwargs or {}))


def _layer_norm_at_fixed_statistics(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    axes = list(range(-len(normalized_shape), 0))
    variance, mean = torch.var_mean(input.detach(), axes, correction=0, keepdim=True)
    return (input - mean) * (variance + eps).rsqrt() * (1 if weight is None else weight) + (0 if bias is None else bias)


def blocking_statistics(g: LabelFunction) -> LabelFunction:
    """`g` with the same predictions, and no derivatives through LayerNorm's means and variances."""

    def predict(labels: torch.Tensor) -> torch.Tensor:
        with _BlockedStatistics():
            return g(labels)

    return predict
