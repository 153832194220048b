"""Small attention networks whose treatment of the labels is known by construction."""

import torch
import torch.nn.functional as F


class AttentionRegressor(torch.nn.Module):
    """One attention step from a few queries to the context, with the labels as values.

    With `labels_in_keys` the labels move the scores, and all curvature passes through them. Without it the
    map is a Nadaraya-Watson smoother, with fixed weights.
    """

    features: torch.Tensor
    queries: torch.Tensor
    label_key: torch.Tensor

    def __init__(self, rows: int, queries: int = 2, *, labels_in_keys: bool = True, seed: int = 0) -> None:
        super().__init__()
        generator, width = torch.Generator().manual_seed(seed), 4
        self.register_buffer("features", torch.randn(1, 1, rows, width, generator=generator))
        self.register_buffer("queries", torch.randn(1, 1, queries, width, generator=generator))
        self.register_buffer("label_key", torch.randn(width, generator=generator) * labels_in_keys)

    def forward(self, y: torch.Tensor) -> torch.Tensor:
        keys = self.features.to(y) + y[:, None] * self.label_key.to(y)
        values = y[:, None].expand_as(keys).contiguous()
        # Like TabPFN, it opens its own kernel context, which overrides the caller's choice.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(self.queries.to(y), keys, values)[0, 0, :, 0]
