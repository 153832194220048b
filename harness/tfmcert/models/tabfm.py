"""TabFM 1.0. The readout is the network's scalar regression output."""

import inspect
import json
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from tfmcert.derivatives.memory import require_room_for_weights
from tfmcert.errors import InputError, TfmcertWarning
from tfmcert.estimator import Task
from tfmcert.models import hub
from tfmcert.models.adapter import ROLES, Adapter, Architecture, Config, Replay, Size, capture_call, literal
from tfmcert.models.calls import KeptWeights, Patch, lazy_copy, replaced, stamp

# fmt: off
RELEASED = dict(
    embed_dim=256, max_classes=10, is_classifier=False, ff_factor=4, feature_group_size=3, num_freq=32,
    col_num_blocks=3, col_nhead=4, col_num_inds=256, row_num_blocks=3, row_nhead=8, row_num_cls=8,
    icl_num_blocks=24, icl_nhead=8, decoder_hidden=4096,
)
SIZES: dict[Size, Config] = {
    "released": RELEASED,
    "shallow": dict(RELEASED, col_num_blocks=1, row_num_blocks=1, icl_num_blocks=1),
    "miniature": dict(
        RELEASED, embed_dim=16, ff_factor=1, num_freq=4, col_num_blocks=1, col_nhead=1, col_num_inds=4,
        row_num_blocks=1, row_nhead=1, row_num_cls=3, icl_num_blocks=3, icl_nhead=2, decoder_hidden=48,
    ),
}
# fmt: on
COSTLY = 2e9
"""Parameters times members, above which one prediction for 256 rows takes a processor about a minute or more."""


class TabFMArchitecture(Architecture):
    checkpoint_name = "tabfm"
    released_bytes = 4 * 1_647_782_989  # the classifier is half a percent smaller
    gains = ("ln.weight", "ln_w.weight")

    def __init__(self, task: Task) -> None:
        self.sizes = {size: dict(config, is_classifier=task == "classification") for size, config in SIZES.items()}

    def build(self, size: Size) -> torch.nn.Module:
        from tabfm import tabfm_v1_0_0_pytorch

        network: torch.nn.Module = tabfm_v1_0_0_pytorch.TabFM(**self.sizes[size])
        for name, buffer in network.named_buffers():
            if "fourier_frequencies" in name:  # built as zeros, which would hide every feature
                buffer.normal_()
        return network

    def save(self, network: torch.nn.Module, size: Size, path: Path) -> None:
        path.mkdir(exist_ok=True)
        save_file(network.state_dict(), path / "model.safetensors", metadata={"format": "pt"})
        (path / "config.json").write_text(json.dumps(self.sizes[size]) + "\n")


class TabFM(Adapter):
    package = "tabfm"
    versions = ">=1.0.1"
    class_prefix = "TabFM"
    reserved = ("model",)
    dtype_options = ("dtype",)
    member_settings = MappingProxyType(dict(dtype=torch.float32, n_estimators=1))
    ensemble_only = ("max_num_rows", "enable_nnls")
    pinned_options = MappingProxyType(dict(dtype="float32"))
    gated_members = 4
    architectures = MappingProxyType({task: TabFMArchitecture(task) for task in ROLES})

    def download(self) -> Path:
        """The package's own `load`, stopped at the first point where the folder is known."""
        from huggingface_hub import PyTorchModelHubMixin, try_to_load_from_cache
        from tabfm import tabfm_v1_0_0_pytorch as loader

        def unless_cached(fetch: Callable[..., Any], repository: str, **options: Any) -> Any:
            config, weights = (
                try_to_load_from_cache(
                    repository, f"{options.get('subfolder')}/{name}", revision=options.get("revision")
                )
                for name in ("config.json", "model.safetensors")
            )
            if isinstance(config, str) and isinstance(weights, str):
                raise _FoundError(Path(weights).parent)
            require_room_for_weights(self.package, TabFMArchitecture.released_bytes)
            return fetch(repository, **options)

        def instead_of_reading(_: Any, model_id: str, **__: Any) -> None:
            raise _FoundError(Path(model_id))

        with (
            hub.downloading(self.package),
            replaced(loader.TabFM_HF, "from_pretrained", unless_cached),
            replaced(PyTorchModelHubMixin, "_from_pretrained", instead_of_reading),
        ):
            try:
                loader.load(self.task, use_cache=False)
            except _FoundError as found:
                if (found.args[0] / "model.safetensors").exists():
                    return Path(found.args[0])
            raise FileNotFoundError("what it fetched holds no model.safetensors")

    def option_names(self) -> list[str]:
        return [*super().option_names(), "dtype"]

    def construct(self, checkpoint: Path, device: str, options: Config) -> Any:
        from tabfm import tabfm_v1_0_0_pytorch

        if not checkpoint.is_dir():
            raise InputError("a TabFM checkpoint is a folder; give the one that holds model.safetensors")
        settings = dict(options)
        loading = {"dtype": settings.pop("dtype")} if "dtype" in settings else {}
        # The package's own cache would never let go of the network.
        network = tabfm_v1_0_0_pytorch.load(self.task, str(checkpoint), device=device, use_cache=False, **loading)
        if network.is_classifier != (self.task == "classification"):
            raise InputError(f"it does not hold a {ROLES[self.task]}")
        return self.estimator_class(network, **settings)

    def source(self, checkpoint: Path, device: str, options: Config) -> str:
        name, where = self.estimator_class.__name__, f"{self.task!r}, {str(checkpoint)!r}, device={device!r}"
        return (
            f"import torch\nfrom tabfm import {name}, tabfm_v1_0_0_pytorch\n\n\n"
            "def make(**options):\n"
            f"    options = {literal(dict(options))} | options\n"
            "    loading = {'dtype': options.pop('dtype')} if 'dtype' in options else {}\n"
            f"    network = tabfm_v1_0_0_pytorch.load({where}, **loading)\n"
            f"    return {name}(network, **options)\n"
        )

    def load(self, checkpoint: Path, device: str) -> Any:
        return _taking_arrays(self.construct(checkpoint, device, {"norm_methods": "none", **self.member_options}))

    def load_default(self, checkpoint: Path, device: str) -> Any:
        estimator = self.construct(checkpoint, device, self.checked_options)
        parameters = sum(parameter.numel() for parameter in estimator.model.parameters())
        if device == "cpu" and parameters * estimator.n_estimators > COSTLY:
            warnings.warn(
                f"each fit of TabFM's ensemble makes {estimator.n_estimators} passes through {parameters:,} "
                "parameters, which can take a CPU hours over one context; use a GPU, a smaller budget, "
                "or the estimator option n_estimators",
                TfmcertWarning,
                stacklevel=2,
            )
        return _taking_arrays(estimator)

    @staticmethod
    def loader_patches(kept: KeptWeights) -> list[Patch]:
        from tabfm import tabfm_v1_0_0_pytorch as loader

        def load(real: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            given = inspect.signature(real).bind(*arguments, **keywords).arguments
            key = stamp(given.get("checkpoint_path")), repr(given)
            # Estimators share one network, as they do under the package's own cache.
            return kept.load(key, partial(real, *arguments, **keywords), shared=True)

        return [(loader, "load", load), (torch.nn.Parameter, "__deepcopy__", _copied_lazily)]

    def network_of(self, estimator: Any) -> torch.nn.Module:
        return estimator.model

    def replay(self, estimator: Any, X: NDArray[Any], y: NDArray[Any], X_query: NDArray[Any]) -> Replay:
        network = estimator.model.requires_grad_(False)
        estimator.fit(X, y)
        with capture_call(network) as call:
            prediction = estimator.predict(X_query)
        features, padded_labels, context_size = call.args
        n = len(y)

        def predict(labels: torch.Tensor) -> torch.Tensor:
            padded = torch.cat([labels, padded_labels[0, n:]])  # query rows carry a filler that is masked
            output: torch.Tensor = network(features, padded[None], context_size, **call.kwargs)
            return output[0, n:, 0]

        return Replay(predict, padded_labels[0, :n], np.asarray(prediction))


class _FoundError(Exception):
    """Carries the folder of a checkpoint out of the package's loader."""


def _copied_lazily(_: Any, parameter: torch.Tensor, memo: dict[int, Any]) -> torch.Tensor:
    """The network is an argument of the estimator, so every clone would otherwise take its gigabytes again."""
    return lazy_copy(parameter)


def _taking_arrays(estimator: Any) -> Any:
    """The package imputes missing values in a frame, and refuses them in an array."""
    for method in ("fit", "predict", "predict_proba"):
        if hasattr(estimator, method):
            setattr(estimator, method, partial(_on_a_frame, getattr(estimator, method)))
    return estimator


def _on_a_frame(method: Any, X: Any, *arguments: Any) -> Any:
    return method(pd.DataFrame(X), *arguments)
