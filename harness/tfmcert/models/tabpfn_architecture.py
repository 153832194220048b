"""TabPFN's five generations: their sizes, their checkpoint format, and the preprocessing that a checkpoint asks for."""

import inspect
import json
from pathlib import Path
from typing import Any, cast

import torch

from tfmcert.estimator import Task
from tfmcert.models.adapter import Architecture, Config, Size

# fmt: off
# A checkpoint carries its own presets from v2.6 on; the package supplies the earlier ones'. That of v2.6 is the
# default of tabpfn 7.0. Those of v3 and v3.5 follow a public port's transcription, not the checkpoints themselves.
_SVD = dict(
    categorical_name="ordinal_very_common_categories_shuffled", global_transformer_name="svd_quarter_components"
)
RELEASED_PRESETS: dict[str, Config] = {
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
            dict(name="squashing_scaler_default", **_SVD),
            dict(name="quantile_uni", categorical_name="numeric", append_original="auto"),
        ],
        REGRESSION_Y_PREPROCESS_TRANSFORMS=(None, "safepower"), ENABLE_GPU_PREPROCESSING=True, OUTLIER_REMOVAL_STD=None,
        FEATURE_SUBSAMPLING_METHOD="auto", FEATURE_SUBSAMPLING_IMPORTANCE_TOP_K_COUNT=150,
    ),
    "v3.5": dict(
        PREPROCESS_TRANSFORMS=[dict(name="none", categorical_name="ordinal_shuffled", max_features_per_estimator=768)],
        OUTLIER_REMOVAL_STD=12.0, SOFTMAX_TEMPERATURE=1.0, ENABLE_GPU_PREPROCESSING=True,
    ),
}
# A miniature is trained on plain standardized features, so its checkpoint asks for no more than that.
MINIATURE_PRESETS = dict(
    PREPROCESS_TRANSFORMS=[dict(name="none", categorical_name="numeric")],
    REGRESSION_Y_PREPROCESS_TRANSFORMS=(None,), FINGERPRINT_FEATURE=False, OUTLIER_REMOVAL_STD=4.0,
)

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
# From v3 on, a classifier ends in attention over the context's one-hot labels, which has room for more classes.
CLASSES = {"v2": 10, "v2.5": 10, "v2.6": 10, "v3": 160, "v3.5": 160}
MINIATURE_DECODER = dict(decoder_head_dim=16, decoder_num_heads=2)
# fmt: on


def hashes_rounding_errors(config: Any, members: int | str) -> bool:
    """Whether another processor can redraw the column that holds a hash of each preprocessed row.

    Untransformed values and NumPy's uniform quantiles come out bit for bit whatever the vector instructions.
    An SVD, a fitted power or a transform in torch does not, and one changed bit makes a new hash.
    """
    exact = ("none",) if config.ENABLE_GPU_PREPROCESSING else ("none", "quantile_uni", "quantile_uni_coarse")
    used = config.PREPROCESS_TRANSFORMS[:1] if members == 1 else config.PREPROCESS_TRANSFORMS
    return config.FINGERPRINT_FEATURE and any(
        preset.name not in exact or preset.global_transformer_name not in (None, "None") for preset in used
    )


def bucket_means(borders: torch.Tensor) -> torch.Tensor:
    """Midpoints, but for the two end buckets: half-normal tails whose median is the bucket's width."""
    mean_over_median = (2 / torch.pi) ** 0.5 / 0.6744897501960817
    means = (borders[:-1] + borders[1:]) / 2
    means[0] = borders[1] - mean_over_median * (borders[1] - borders[0])
    means[-1] = borders[-2] + mean_over_median * (borders[-1] - borders[-2])
    return means


class TabPFNArchitecture(Architecture):
    constants = ("rope.freqs",)

    def __init__(self, generation: str, task: Task = "regression") -> None:
        self.generation, self.task = generation, task
        self.module_name = "tabpfn_" + generation.replace(".", "_")
        self.serves_both_tasks = generation == "v3.5"
        # The package reads the generation from the name. The format is that of the released checkpoint.
        self.checkpoint_name = f"tabpfn-{generation}.{'safetensors' if generation == 'v3.5' else 'ckpt'}"
        released = {"max_num_classes": 0, "num_buckets": 5000, **RELEASED[generation]}
        if task == "classification":
            released["max_num_classes"] = CLASSES[generation]
            if generation == "v2.5":
                released |= dict(nlayers=24, encoder_type="linear")
        miniature = dict(MINIATURE, features_per_group=2) if generation == "v2" else MINIATURE  # its limit
        self.sizes: dict[Size, dict[str, Any]] = {
            "released": released,
            "shallow": {key: SHALLOW.get(key, value) for key, value in released.items()},
            "miniature": {key: miniature.get(key, value) for key, value in released.items()},
        }
        if task == "classification" and generation == "v3":
            self.sizes["miniature"] |= MINIATURE_DECODER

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
        # Up to v2.6, a regressor's borders belong to its loss.
        if self.task == "regression" and not hasattr(network, "regression_borders"):
            state["criterion.borders"] = self.borders(size)
            state["criterion.losses_per_bucket"] = torch.zeros(self.sizes[size]["num_buckets"])
        checkpoint: dict[str, Any] = {
            "state_dict": state,
            "config": dict(self.sizes[size]),
            "architecture_name": self.module_name,
        }
        if self.generation in RELEASED_PRESETS:
            checkpoint["inference_config"] = self._presets(released=size != "miniature")
        _write(checkpoint, path)

    def with_released_presets(self, checkpoint: Path, path: Path) -> None:
        """Write the network in `checkpoint` to `path`, with the released checkpoint's preprocessing."""
        from tabpfn.checkpoint import Checkpoint

        _write(Checkpoint(checkpoint).load() | {"inference_config": self._presets(released=True)}, path)

    def _presets(self, *, released: bool) -> Config:
        presets = RELEASED_PRESETS[self.generation] if released else MINIATURE_PRESETS
        if self.task == "regression" and not self.serves_both_tasks:
            return presets
        return {**presets, "MAX_NUMBER_OF_CLASSES": CLASSES[self.generation]}


def _write(checkpoint: dict[str, Any], path: Path) -> None:
    if path.suffix != ".safetensors":
        torch.save(checkpoint, path)
        return
    from tabpfn.checkpoint import save_as_safetensors

    save_as_safetensors(checkpoint, path)
    # The library writes the metadata in a random order, which would give equal weights different digests.
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.dumps(json.loads(file.read(length)), sort_keys=True, separators=(",", ":"))
        file.seek(8)
        file.write(header.encode().ljust(length))
