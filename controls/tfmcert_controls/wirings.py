"""The small transformers of the paper's appendix C.5, which differ in how the labels are wired in.

Each takes features (tasks, context + queries, 2) and raw labels (tasks, context) to predictions (tasks, queries).
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tfmcert_controls.gaussian_process import FEATURES

WIDTH, DEPTH, HEADS, HIDDEN, SLIM_HIDDEN = 64, 3, 4, 128, 40


def _attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    heads = (tokens.unflatten(-1, (HEADS, -1)).transpose(1, 2) for tokens in (queries, keys, values))
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def _feed_forward(hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))


class _Layer(nn.Module):
    """Every row attends to the context rows. Normalization follows each residual sum."""

    def __init__(self, hidden: int = HIDDEN, *, normalized: bool = True) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.feed_forward = _feed_forward(hidden)
        self.after_attention, self.after_feed_forward = (
            nn.LayerNorm(WIDTH) if normalized else nn.Identity() for _ in range(2)
        )

    def forward(self, tokens: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """`values` has one token per context row."""
        return self.finish(tokens, self.output(self.mix(tokens, self.value(values))))

    def mix(self, tokens: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return _attend(self.query(tokens), self.key(tokens[:, : values.shape[1]]), values)

    def finish(self, tokens: torch.Tensor, mixed: torch.Tensor) -> torch.Tensor:
        tokens = self.after_attention(tokens + mixed)
        return self.after_feed_forward(tokens + self.feed_forward(tokens))


class _Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.labels, self.head = nn.Linear(FEATURES, WIDTH), nn.Linear(1, WIDTH), nn.Linear(WIDTH, 1)
        self.query_marker = nn.Parameter(torch.zeros(WIDTH))

    def embed(self, X: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A feature token and a label token for every row. A query's label token is the marker."""
        markers = self.query_marker.expand(len(X), X.shape[1] - y.shape[1], -1)
        return self.features(X), torch.cat([self.labels(y[..., None]), markers], dim=1)


class OneStream(_Encoder):
    """Labels are added to the tokens that the scores are computed from, or with `value_only` to each layer's values."""

    def __init__(self, *, value_only: bool = False, normalized: bool = True) -> None:
        super().__init__()
        self.value_only = value_only
        self.layers = nn.ModuleList(_Layer(normalized=normalized) for _ in range(DEPTH))

    def forward(self, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        n = y.shape[1]
        tokens, labels = self.embed(X, y)
        markers = F.pad(labels[:, n:], (0, 0, n, 0))
        tokens = tokens + (markers if self.value_only else labels)
        for layer in self.layers:
            tokens = layer(tokens, tokens[:, :n] + labels[:, :n] if self.value_only else tokens[:, :n])
        return self.head(tokens[:, n:])[..., 0]


class _TwoStreamLayer(nn.Module):
    """The feature stream sets the attention weights of both streams, and never reads the label stream."""

    def __init__(self, hidden: int, *, linear: bool) -> None:
        super().__init__()
        self.linear, self.features = linear, _Layer(hidden)
        self.value, self.output = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        if not linear:
            self.feed_forward = _feed_forward(hidden)
            self.after_attention, self.after_feed_forward = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor, n: int) -> tuple[torch.Tensor, torch.Tensor]:
        labels = labels + self.output(self.features.mix(tokens, self.value(labels[:, :n])))
        tokens = self.features(tokens, tokens[:, :n])
        if not self.linear:
            labels = self.after_attention(labels)
            labels = self.after_feed_forward(labels + self.feed_forward(labels + tokens))
        return tokens, labels


class TwoStreams(_Encoder):
    """The labels cannot move the attention scores. With `linear`, the predictions are affine in them."""

    def __init__(self, hidden: int = HIDDEN, *, linear: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_TwoStreamLayer(hidden, linear=linear) for _ in range(DEPTH))

    def forward(self, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        n = y.shape[1]
        tokens, labels = self.embed(X, y)
        for layer in self.layers:
            tokens, labels = layer(tokens, labels, n)
        return self.head(labels[:, n:])[..., 0]


WIRINGS: dict[str, Callable[[], nn.Module]] = {
    "token": OneStream,
    "value-only": partial(OneStream, value_only=True),
    "score-blocked": TwoStreams,
    "label-linear": partial(TwoStreams, linear=True),
    "slim": partial(TwoStreams, SLIM_HIDDEN),
    "no-layernorm": partial(OneStream, normalized=False),
}
