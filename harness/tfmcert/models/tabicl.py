"""TabICL-v2. The readout is the mean over the predicted quantiles."""

import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tfmcert.errors import InputError
from tfmcert.estimator import Task
from tfmcert.geometry.manifold import Array
from tfmcert.models import hub
from tfmcert.models.adapter import LEVELS, ROLES, Adapter, Architecture, Config, Forecast, Replay, Size, capture_call
from tfmcert.models.calls import KeptWeights, Patch, stamp

# fmt: off
RELEASED = dict(
    max_classes=0, num_quantiles=999, embed_dim=128, ff_factor=2, bias_free_ln=True,
    col_num_blocks=3, col_nhead=8, col_num_inds=128,
    row_num_blocks=3, row_nhead=8, row_num_cls=4, row_rope_interleaved=False,
    icl_num_blocks=12, icl_nhead=8,
)
SIZES: dict[Size, Config] = {
    "released": RELEASED,
    "shallow": dict(RELEASED, col_num_blocks=1, row_num_blocks=1, icl_num_blocks=1),
    "miniature": dict(
        RELEASED, num_quantiles=9, embed_dim=16, col_num_blocks=1, col_nhead=2, col_num_inds=8,
        row_num_blocks=1, row_nhead=2, icl_num_blocks=3, icl_nhead=4,
    ),
}
CLASSIFIER_SIZES: dict[Size, Config] = {
    size: dict(config, max_classes=10, bias_free_ln=size == "miniature") for size, config in SIZES.items()
}
# fmt: on


class TabICLArchitecture(Architecture):
    checkpoint_name = "tabicl-v2.ckpt"
    constants = ("rope.freqs",)

    def __init__(self, task: Task) -> None:
        self.sizes = SIZES if task == "regression" else CLASSIFIER_SIZES

    def build(self, size: Size) -> torch.nn.Module:
        from tabicl import TabICLRegressor

        # The network's module moved between releases; the regressor's always imports the class.
        network: torch.nn.Module = sys.modules[TabICLRegressor.__module__].TabICL(**self.sizes[size])
        return network

    def save(self, network: torch.nn.Module, size: Size, path: Path) -> None:
        torch.save({"config": dict(self.sizes[size]), "state_dict": network.state_dict()}, path)


class TabICL(Adapter):
    package = "tabicl"
    versions = ">=2.0"
    label_dtype = np.float32
    class_prefix = "TabICL"
    reserved = ("model_path", "checkpoint_version", "allow_auto_download", "device")
    member_settings = MappingProxyType(dict(n_estimators=1, use_amp=False, use_fa3=False, offload_mode=False))
    ensemble_only = ("kv_cache",)
    gpu_options = MappingProxyType(dict(use_amp=False, use_fa3=False))
    has_distribution = True
    architectures = MappingProxyType({task: TabICLArchitecture(task) for task in ROLES})

    def download(self) -> Path:
        estimator = self.estimator_class()
        with hub.downloading(self.package):
            estimator._load_model()
        return Path(estimator.model_path_)

    def arguments(self, checkpoint: Path, device: str) -> dict[str, Any]:
        return dict(model_path=str(checkpoint), allow_auto_download=False, device=device)

    def load(self, checkpoint: Path, device: str) -> Any:
        return self._loaded(self.construct(checkpoint, device, self.member_options))

    def load_default(self, checkpoint: Path, device: str) -> Any:
        return self._loaded(self.construct(checkpoint, device, self.ensemble_options(device)))

    def _loaded(self, estimator: Any) -> Any:
        # Left to `fit`, a bad checkpoint would look like a bad table. The copy keeps `estimator` unfitted.
        probe = copy.copy(estimator)
        probe._load_model()
        if (probe.model_.max_classes > 0) != (self.task == "classification"):
            raise InputError(f"it does not hold a {ROLES[self.task]}")
        return estimator

    @staticmethod
    def loader_patches(kept: KeptWeights) -> list[Patch]:
        from tabicl import TabICLClassifier, TabICLRegressor

        return [(kind, "_load_model", partial(_load_kept, kept)) for kind in (TabICLRegressor, TabICLClassifier)]

    def device_of(self, estimator: Any) -> str:
        (probe := copy.copy(estimator))._resolve_device()
        return str(probe.device_)

    def network_of(self, estimator: Any) -> torch.nn.Module:
        return estimator.model_

    def forecast(self, estimator: Any, X: Array, y: Array) -> Forecast:
        # `predict` has no density, so it comes from the package's own interpolation of the ensemble's quantiles.
        # That works on standardized labels, and at the levels that the network predicts.
        to_distribution, scaler = estimator.model_.quantile_dist, estimator.y_scaler_
        own_levels, mean, scale = to_distribution.alpha_levels, scaler.mean_.item(), scaler.scale_.item()
        found = estimator.predict(X, ["mean", "median", "quantiles"], alphas=[*LEVELS.tolist(), *own_levels.tolist()])
        quantiles, own = np.hsplit(found.pop("quantiles"), [len(LEVELS)])
        knots, truth = (torch.as_tensor((v.astype(float) - mean) / scale).to(own_levels) for v in (own, y[:, None]))
        log_density = to_distribution(knots).log_prob(truth)[:, 0].cpu().numpy() - np.log(scale)
        return Forecast(quantiles, log_density, found)

    def replay(self, estimator: Any, X: NDArray[Any], y: NDArray[Any], X_query: NDArray[Any]) -> Replay:
        network = estimator.fit(X, y).model_.requires_grad_(False)
        with capture_call(network.col_embedder) as call:  # `predict` never enters the network's own forward
            prediction = estimator.predict(X_query)
        inputs = inspect.signature(network.col_embedder.forward).bind(*call.args, **call.kwargs).arguments
        # In eval mode these four dispatch to a branch without gradients. The blocks below them stay in it.
        for dispatcher in (network, network.col_embedder, network.row_interactor, network.icl_predictor):
            dispatcher.training = True
        attention = sys.modules[type(network).__module__.rpartition(".")[0] + ".attention"]

        def predict(labels: torch.Tensor) -> torch.Tensor:
            # FlashAttention-3 runs in float16, and the training branch ignores `use_fa3`.
            with attention.flash_attn3_toggle(False):
                quantiles: torch.Tensor = network(inputs["X"], labels[None])[0]
            return quantiles.mean(-1)  # the package sorts them first, which the mean does not see

        return Replay(predict, inputs["y_train"][0], prediction)


_LOADING_OPTIONS = {"model_path", "checkpoint_version", "allow_auto_download"}
"""The attributes that the package's loader has been seen to read. Another release's may add to them."""


def _load_kept(kept: KeptWeights, load_model: Callable[[Any], None], estimator: Any) -> None:
    """The loader runs on a stand-in, which notes what it reads and what it sets."""

    def load() -> dict[str, Any]:
        loaded: dict[str, Any] = {}

        def read(self: Any, name: str) -> Any:
            if name in vars(estimator) and name not in loaded:
                _LOADING_OPTIONS.add(name)
            return object.__getattribute__(self, name)

        def write(self: Any, name: str, value: Any) -> None:
            loaded[name] = vars(self)[name] = value

        watched = type(type(estimator).__name__, (type(estimator),), {"__getattribute__": read, "__setattr__": write})
        stand_in: Any = object.__new__(watched)
        vars(stand_in).update(vars(estimator))
        load_model(stand_in)
        return loaded

    options = tuple((name, repr(vars(estimator).get(name))) for name in sorted(_LOADING_OPTIONS))
    key: tuple[Any, ...] = type(estimator), stamp(estimator.model_path), options
    vars(estimator).update(kept.load(key, load))
