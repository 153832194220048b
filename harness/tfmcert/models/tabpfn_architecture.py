"""The sizes and the checkpoint format of TabPFN's five generations."""

import inspect
from pathlib import Path
from typing import Any, cast

import torch

from tfmcert.models.adapter import Architecture, Config, Size

# fmt: off
_CELL_TOKENS = dict(
    emsize=192, nhead=3, features_per_group=3, num_thinking_rows=64,
    encoder_type="mlp", encoder_mlp_hidden_dim=1024,
)
_ROW_TOKENS = dict(
    embed_dim=128, nlayers=24, feature_group_size=3, ff_factor=2, icl_num_kv_heads_test=1,
    dist_embed_num_blocks=3, dist_embed_num_heads=8, dist_embed_num_inducing_points=128,
    feat_agg_num_blocks=3, feat_agg_num_heads=8, decoder_use_softmax_scaling=True,
)
RELEASED: dict[str, Config] = {
    "v2": dict(emsize=192, nlayers=12, nhead=6, features_per_group=2),
    "v2.5": dict(_CELL_TOKENS, nlayers=18),
    "v2.6": dict(_CELL_TOKENS, nlayers=24),
    "v3": dict(_ROW_TOKENS, feat_agg_num_cls_tokens=4, icl_num_heads=8),
    "v3.5": dict(_ROW_TOKENS, feat_agg_num_cls_tokens=8, icl_num_heads=16, max_num_classes=160),
}
# Each of these replaces the keys that it shares with a generation's released configuration.
SHALLOW = dict(nlayers=1, dist_embed_num_blocks=1, feat_agg_num_blocks=1)
MINIATURE = dict(
    num_buckets=32, nlayers=3,
    emsize=48, nhead=2, features_per_group=4, num_thinking_rows=2, encoder_mlp_hidden_dim=48,
    embed_dim=16, dist_embed_num_blocks=1, dist_embed_num_heads=2, dist_embed_num_inducing_points=8,
    feat_agg_num_blocks=1, feat_agg_num_heads=2, feat_agg_num_cls_tokens=4, icl_num_heads=2,
)

# A checkpoint carries its own preprocessing from v2.6 on; the package supplies the earlier ones'.
# That of v2.6 is the preset of tabpfn 7.0. Those of v3 and v3.5 are partly inferred, and affect only cost.
_SVD = dict(
    categorical_name="ordinal_very_common_categories_shuffled", global_transformer_name="svd_quarter_components"
)
PREPROCESSING: dict[str, Config] = {
    "v2.6": dict(
        PREPROCESS_TRANSFORMS=[
            dict(name="quantile_uni", categorical_name="numeric", max_features_per_estimator=680),
            dict(name="quantile_uni", append_original="auto", **_SVD),
        ],
        REGRESSION_Y_PREPROCESS_TRANSFORMS=("none",), POLYNOMIAL_FEATURES=10, OUTLIER_REMOVAL_STD=None,
        MAX_NUMBER_OF_FEATURES=2000, MAX_NUMBER_OF_SAMPLES=50_000,
    ),
    "v3": dict(
        PREPROCESS_TRANSFORMS=[
            dict(name="quantile_uni", categorical_name="numeric", append_original="auto"),
            dict(name="squashing_scaler_default", **_SVD),
        ],
        REGRESSION_Y_PREPROCESS_TRANSFORMS=(None, "safepower"), ENABLE_GPU_PREPROCESSING=True,
    ),
    "v3.5": dict(
        PREPROCESS_TRANSFORMS=[dict(name="none", categorical_name="ordinal_shuffled")],
        OUTLIER_REMOVAL_STD=12.0, SOFTMAX_TEMPERATURE=1.0, ENABLE_GPU_PREPROCESSING=True,
    ),
}
# A miniature is trained on plain standardized features, so its checkpoint asks for no more than that.
MINIATURE_PREPROCESSING = dict(
    PREPROCESS_TRANSFORMS=[dict(name="none", categorical_name="numeric")],
    REGRESSION_Y_PREPROCESS_TRANSFORMS=(None,), FINGERPRINT_FEATURE=False, OUTLIER_REMOVAL_STD=4.0,
)
# fmt: on


def bucket_means(borders: torch.Tensor) -> torch.Tensor:
    """Midpoints, but for the two end buckets: half-normal tails whose median is the bucket's width."""
    mean_over_median = (2 / torch.pi) ** 0.5 / 0.6744897501960817
    means = (borders[:-1] + borders[1:]) / 2
    means[0] = borders[1] - mean_over_median * (borders[1] - borders[0])
    means[-1] = borders[-2] + mean_over_median * (borders[-1] - borders[-2])
    return means


class TabPFNArchitecture(Architecture):
    constants = ("rope.freqs",)

    def __init__(self, generation: str) -> None:
        self.generation = generation
        self.module_name = "tabpfn_" + generation.replace(".", "_")
        self.checkpoint_name = f"tabpfn-{generation}.ckpt"  # the package reads the generation from it
        released = {"max_num_classes": 0, "num_buckets": 5000, **RELEASED[generation]}
        miniature = dict(MINIATURE, features_per_group=2) if generation == "v2" else MINIATURE  # its limit
        self.sizes = {
            "released": released,
            "shallow": {key: SHALLOW.get(key, value) for key, value in released.items()},
            "miniature": {key: miniature.get(key, value) for key, value in released.items()},
        }

    def build(self, size: Size) -> torch.nn.Module:
        from tabpfn.architectures import ARCHITECTURES

        module = ARCHITECTURES[self.module_name]
        config, _ = module.parse_config(dict(self.sizes[size]))
        older_releases = "cache_trainset_representation" in inspect.signature(module.get_architecture).parameters
        arguments = {"cache_trainset_representation": False} if older_releases else {}
        network: torch.nn.Module = module.get_architecture(config, **arguments)
        if size == "miniature" and hasattr(network, "regression_borders"):
            # 32 buckets cannot span the built-in range of +-128.
            cast(torch.Tensor, network.regression_borders).copy_(self.borders(size))
        return network

    def borders(self, size: Size) -> torch.Tensor:
        """Bucket borders. Normal quantiles stand in for the released ones, which only a checkpoint holds."""
        buckets = self.sizes[size]["num_buckets"]
        if size == "miniature":
            return torch.linspace(-5, 5, buckets + 1)
        levels = (torch.arange(buckets + 1, dtype=torch.float64) + 0.5) / (buckets + 1)
        quantiles: torch.Tensor = torch.special.ndtri(levels)
        return quantiles.float()

    def save(self, network: torch.nn.Module, size: Size, path: Path) -> None:
        state = dict(network.state_dict())
        if not hasattr(network, "regression_borders"):  # up to v2.6 the borders belong to the loss
            state["criterion.borders"] = self.borders(size)
            state["criterion.losses_per_bucket"] = torch.zeros(self.sizes[size]["num_buckets"])
        checkpoint: dict[str, Any] = {
            "state_dict": state,
            "config": dict(self.sizes[size]),
            "architecture_name": self.module_name,
        }
        if self.generation in PREPROCESSING:
            preprocessing = MINIATURE_PREPROCESSING if size == "miniature" else PREPROCESSING[self.generation]
            checkpoint["inference_config"] = preprocessing
        torch.save(checkpoint, path)
