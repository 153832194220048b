"""Mitra's regressor, from AutoGluon. It scales labels from 0 to 1, and its readout is one linear output."""

import importlib
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from tfmcert.contracts.case import Variant
from tfmcert.contracts.profile import Profile
from tfmcert.errors import InputError
from tfmcert.models import hub
from tfmcert.models.adapter import Adapter, Architecture, Config, Replay, Size, capture_call

HOME = "autogluon.tabular.models.mitra"
RELEASED = dict(dim=512, n_layers=12, n_heads=4)
SIZES: dict[Size, Config] = {
    "released": RELEASED,
    "shallow": dict(RELEASED, n_layers=1),
    "miniature": dict(dim=32, n_layers=2, n_heads=2),
}
PLAIN = dict(fine_tune=False, random_mirror_regression=False, random_mirror_x=False)
PROFILE = Profile(
    promises=("label-shift", "label-scale"),
    accepts=("frames", "series", "missing"),
    options={
        "ensemble": dict(n_estimators=2),
        "mirrors": dict(random_mirror_regression=True, random_mirror_x=True),
        "fine-tuned": dict(fine_tune=True, fine_tune_steps=2),
    },
    steady=Variant(dict(PLAIN, verbose=False)),
    left_out={"*": "each fit takes seconds"},
    many_queries=1100,
)


class MitraArchitecture(Architecture):
    sizes = SIZES
    checkpoint_name = "mitra"

    def build(self, size: Size) -> torch.nn.Module:
        network: torch.nn.Module = importlib.import_module(f"{HOME}._internal.models.tab2d").Tab2D(
            **self.sizes[size],
            dim_output=1,
            task="REGRESSION",
            use_pretrained_weights=False,
            path_to_weights="",
            device="cpu",
        )
        return network

    def save(self, network: Any, size: Size, path: Path) -> None:
        network.save_pretrained(str(path))


class Mitra(Adapter):
    package = "autogluon.tabular"
    versions = ">=1.6"
    scaling = "min-max"
    reserved = ("hf_model", "device")
    member_settings = MappingProxyType(
        dict(PLAIN, n_estimators=1, shuffle_features=False, use_random_transforms=False, verbose=False)
    )
    class_prefix = "Mitra"
    architectures = MappingProxyType({"regression": MitraArchitecture()})

    @property
    def estimator_class(self) -> Any:
        return importlib.import_module(f"{HOME}.sklearn_interface").MitraRegressor

    def source(self, checkpoint: Path, device: str, options: Config) -> str:
        return super().source(checkpoint, device, options).replace(self.package, self.estimator_class.__module__, 1)

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download

        repository = inspect.signature(self.estimator_class).parameters["hf_model"].default
        with hub.downloading(self.package):
            hub.cached_first(hf_hub_download, repository, "config.json")
            return Path(hub.cached_first(hf_hub_download, repository, "model.safetensors")).parent

    def arguments(self, checkpoint: Path, device: str) -> dict[str, Any]:
        return dict(hf_model=str(checkpoint), device=device)

    def construct(self, checkpoint: Path, device: str, options: Config) -> Any:
        if not checkpoint.is_dir():  # the package would take its name for a repository on the hub
            raise InputError("Mitra's weights are a folder with config.json and model.safetensors")
        estimator = super().construct(checkpoint, device, options)
        estimator.tfmcert_profile = PROFILE
        return estimator

    def load(self, checkpoint: Path, device: str) -> Any:
        return Member(self.construct(checkpoint, device, self.member_options))

    def load_default(self, checkpoint: Path, device: str) -> Any:
        return self.construct(checkpoint, device, {"verbose": False} | dict(self.checked_options))

    def departures(self, checkpoint: Path, device: str, *, default: bool) -> dict[str, str]:
        if default:
            return {}
        return {
            "precision": "float32, where the package always predicts in bfloat16",
            "scaling": "fitted on the whole context, where the package takes a random four fifths",
        }

    def network_of(self, estimator: Any) -> torch.nn.Module:
        network: torch.nn.Module = estimator.trainers[0].model
        return network

    def replay(self, estimator: Any, X: NDArray[Any], y: NDArray[Any], X_query: NDArray[Any]) -> Replay:
        network = self.network_of(estimator.fit(X, y)).requires_grad_(False)
        with capture_call(network) as call:
            prediction = estimator.predict(X_query)
        features, captured, *rest = call.args
        # The network writes into its features.
        return Replay(lambda labels: network(features.clone(), labels[None], *rest)[0], captured[0], prediction)


class Member:
    """One network in float32, which sees the whole context in its own order."""

    def __init__(self, estimator: Any) -> None:
        self.estimator, self.trainers = estimator, estimator.trainers

    def fit(self, X: NDArray[Any], y: NDArray[Any]) -> Self:
        # Given validation rows, it holds none out. It fills missing cells in place, hence the copies.
        with _quietly():
            (trainer,) = self.estimator.fit(X.copy(), y, X[:2].copy(), y[:2]).trainers
        trainer.cfg.hyperparams["precision"], trainer.rng = "float32", _InOrder()
        for module in trainer.model.modules():
            if hasattr(module, "use_flash_attn"):
                module.use_flash_attn = False
        return self

    def predict(self, X: NDArray[Any]) -> NDArray[Any]:
        with _quietly():
            predictions: NDArray[Any] = self.estimator.predict(X.copy())
        return predictions


@contextmanager
def _quietly() -> Iterator[None]:
    """Without a GPU, torch says that it pins no memory, and that autocast to float32 does nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(autocast|pin_memory)")
        yield


class _InOrder:
    """Stands in for the generator with which every prediction shuffles the context."""

    def choice(self, count: int, size: int, replace: bool) -> NDArray[Any]:
        return np.arange(size)
