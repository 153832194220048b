"""TabDPT 1.2 and 1.3. The readout is a softmax over label bins, times the bins' centres."""

import inspect
import json
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from tfmcert.estimator import Task, seeded
from tfmcert.geometry.manifold import Array
from tfmcert.models import hub
from tfmcert.models.adapter import LEVELS, ROLES, Adapter, Architecture, Config, Forecast, Replay, Size, capture_call
from tfmcert.models.calls import KeptWeights, Patch, package_call, replaced, stamp

# fmt: off
RELEASED = dict(
    emsize=512, nlayers=32, nhead=8, ff_dim=512, y_encoder_dim=128, n_thinking_rows=64,
    max_num_features=128, max_num_classes=16, min_eval_context=64, max_eval_context=1048576,
    regression_bin_count=2048, regression_bin_min=-10, regression_bin_max=10,
    enc_cell_dim=-1, num_col_attn_layers=2,
)
SIZES: dict[Size, Config] = {
    "released": RELEASED,
    "shallow": dict(RELEASED, nlayers=1),
    "miniature": dict(
        RELEASED, emsize=96, nlayers=4, nhead=2, ff_dim=96, y_encoder_dim=8, n_thinking_rows=2,
        max_num_features=96, max_num_classes=3, regression_bin_count=32, regression_bin_min=-5,
        regression_bin_max=5,
    ),
}
# One released network serves both tasks. The regression miniature has room for three classes only.
CLASSIFIER_SIZES: dict[Size, Config] = {size: dict(config, max_num_classes=16) for size, config in SIZES.items()}
CONSTRUCTOR_NAMES = dict(
    emsize="ninp", ff_dim="nhid", max_num_features="num_features", max_num_classes="n_out",
    min_eval_context="base_len", max_eval_context="max_len",
)
# fmt: on


def bin_mean(network: Any, logits: torch.Tensor) -> torch.Tensor:
    """The expected label under `logits`, whose last axis holds the class logits and then the bins."""
    low, high = network.regression_bin_min, network.regression_bin_max
    edges = torch.linspace(low, high, network.regression_bin_count + 1, device=logits.device)
    return logits[..., network.n_out :].softmax(-1) @ ((edges[:-1] + edges[1:]) / 2)


class TabDPTArchitecture(Architecture):
    gains = ("q_norm.weight", "k_norm.weight")

    def __init__(self, version: str, task: Task) -> None:
        self.sizes = SIZES if task == "regression" else CLASSIFIER_SIZES
        self.checkpoint_name = f"tabdpt-v{version}.safetensors"

    def build(self, size: Size) -> torch.nn.Module:
        from tabdpt.model import TabDPTModel

        arguments = {CONSTRUCTOR_NAMES.get(key, key): value for key, value in self.sizes[size].items()}
        network: torch.nn.Module = TabDPTModel(dropout=0.0, use_flash=False, **arguments)
        return network

    def save(self, network: torch.nn.Module, size: Size, path: Path) -> None:
        config = {"model": self.sizes[size], "training": {"dropout": 0.0}, "env": {"device": "cpu"}}
        save_file(network.state_dict(), path, metadata={"cfg": json.dumps(config)})


class TabDPT(Adapter):
    """The ensemble, over orderings of the features and classes, is an argument of `predict`."""

    package = "tabdpt"
    ddof = 1
    label_dtype = np.float32
    scale_epsilon = 1e-6
    class_prefix = "TabDPT"
    reserved = ("model_weight_path", "device", "self", "X", "output_type")
    member_settings = MappingProxyType(dict(use_flash=False, compile=False, n_ensembles=1))
    ensemble_only = ("context_size", "batch_size")
    gpu_options = MappingProxyType(dict(use_flash=False, compile=False))

    def __init__(self, version: str) -> None:
        self.versions = f"=={version}.*"  # Each minor release loads only its own checkpoints.
        self.has_distribution = version != "1.2"
        self.architectures = {task: TabDPTArchitecture(version, task) for task in ROLES}

    def download(self) -> Path:
        from tabdpt import estimator

        with hub.downloading(self.package), replaced(estimator, "hf_hub_download", hub.cached_first), package_call():
            return Path(self.estimator_class(device="cpu").path)

    def predict_option_names(self) -> list[str]:
        return list(inspect.signature(self.estimator_class.predict).parameters)

    def arguments(self, checkpoint: Path, device: str) -> dict[str, Any]:
        return dict(model_weight_path=str(checkpoint), device=device, verbose=False)

    def load(self, checkpoint: Path, device: str) -> Any:
        # Without a seed, a single member keeps the features in their own order.
        building, predicting = self.split_options(self.member_options)
        return self._predicting(self.construct(checkpoint, device, building), predicting)

    def load_default(self, checkpoint: Path, device: str) -> Any:
        building, predicting = self.split_options(self.ensemble_options(device))
        return self._predicting(self.construct(checkpoint, device, building), {"seed": 0} | predicting)

    def _predicting(self, estimator: Any, options: Config) -> Any:
        estimator.fit = partial(_fit_seeded, estimator.fit)
        if self.task == "classification":
            return EnsembleClassifier(estimator, options)
        estimator.predict = partial(_predict, estimator.predict, options)
        return estimator

    def seed_predictions(self, estimator: Any) -> None:
        # Without a seed, the ensemble's orderings are drawn afresh in every call.
        for name in ("predict", "predict_proba"):
            if (method := getattr(estimator, name, None)) and "seed" in inspect.signature(method).parameters:
                setattr(estimator, name, partial(_predict, method, {"seed": 0}))

    @staticmethod
    def loader_patches(kept: KeptWeights) -> list[Patch]:
        from tabdpt import estimator

        # The constructor maps the file, which costs little, and then builds the network from its tensors.
        opened: list[Hashable] = []

        def note_file(safe_open: Callable[..., Any], path: str, *arguments: Any, **keywords: Any) -> Any:
            opened[:] = [stamp(path)]
            return safe_open(path, *arguments, **keywords)

        def build(load: Callable[..., Any], model_state: Any, *arguments: Any, **options: Any) -> Any:
            network = partial(load, model_state, *arguments, **options)
            return kept.load((opened.pop(), repr((arguments, options))), network) if opened else network()

        return [(estimator, "safe_open", note_file), (getattr(estimator, "TabDPTModel", None), "load", build)]

    def network_of(self, estimator: Any) -> torch.nn.Module:
        return estimator.model

    def forecast(self, estimator: Any, X: Array, y: Array) -> Forecast | None:
        import tabdpt

        if not hasattr(tabdpt, "distribution_quantiles"):  # it came with 1.3
            return None
        full = estimator.predict(X, output_type="full")
        borders, log_masses = full["borders"].cpu().numpy(), full["logits"].log_softmax(-1).cpu().numpy()
        # The bins are flat, and there is no density beyond the outer ones.
        log_densities = np.pad(log_masses - np.log(np.diff(borders)), [(0, 0), (1, 1)], constant_values=-np.inf)
        return Forecast(
            np.stack(tabdpt.distribution_quantiles(full, LEVELS.tolist()), axis=1),
            log_densities[np.arange(len(y)), np.searchsorted(borders, y)],
            {name: getattr(tabdpt, f"distribution_{name}")(full) for name in ("mean", "median", "mode")},
        )

    def replay(self, estimator: Any, X: NDArray[Any], y: NDArray[Any], X_query: NDArray[Any]) -> Replay:
        estimator.fit(X, y)
        network = estimator.model.requires_grad_(False)
        with capture_call(network) as call:
            prediction = estimator.predict(X_query)
        captured = call.kwargs.pop("y_src")[0]

        def logits(labels: torch.Tensor) -> torch.Tensor:
            return network(y_src=labels[None], **call.kwargs)[:, 0]

        head = partial(bin_mean, network)
        return Replay(lambda labels: head(logits(labels)), captured, prediction, logits, head)


class EnsembleClassifier:
    """TabDPT's classifier on any labels, with the probabilities of the ensemble that its `predict` uses.

    The package takes the integers from zero alone, and its own `predict_proba` is one member.
    """

    def __init__(self, estimator: Any, options: Config) -> None:
        self.estimator, self.model, self.options = estimator, estimator.model, dict(options)

    def fit(self, X: NDArray[Any], y: NDArray[Any]) -> "EnsembleClassifier":
        self.classes_, indices = np.unique(y, return_inverse=True)
        self.estimator.fit(X, indices)
        return self

    def predict_proba(self, X: NDArray[Any]) -> NDArray[Any]:
        return _predict(self.estimator.ensemble_predict_proba, self.options, X)

    def predict(self, X: NDArray[Any]) -> NDArray[Any]:
        return self.classes_[self.predict_proba(X).argmax(-1)]


def _fit_seeded(fit: Any, X: NDArray[Any], y: NDArray[Any]) -> None:
    """A table wider than the network is reduced by a randomized PCA, which draws from torch's global generator."""
    with seeded():
        fit(X, y)


def _predict(method: Any, options: Config, X: NDArray[Any], **more: Any) -> Any:
    if options.get("n_ensembles") == 1:  # a replay needs all the queries in one call of the network
        options = {**options, "batch_size": options.get("batch_size") or len(X)}
    return method(X, **{**options, **more})
