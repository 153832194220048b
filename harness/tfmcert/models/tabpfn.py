"""TabPFN v2 to v3.5. The readout is a tempered softmax over label buckets, times the buckets' means."""

import os
from http import HTTPStatus
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from numpy.typing import NDArray

from tfmcert.errors import InputError, UnavailableError, summary
from tfmcert.models.adapter import Adapter, Replay, capture_call
from tfmcert.models.hub import WITHOUT_DOWNLOAD
from tfmcert.models.tabpfn_architecture import TabPFNArchitecture, bucket_means

FIT_MODE = "fit_preprocessors"
"""With a key-value cache, `predict` would not pass the labels to the network at all."""


class TabPFN(Adapter):
    package = "tabpfn"
    architecture: TabPFNArchitecture

    def __init__(self, generation: str) -> None:
        self.generation = generation
        self.inference = {"fit_mode": FIT_MODE}
        self.versions = ">=9.0" if generation == "v3.5" else ">=8.1"  # releases before 8.1 send telemetry
        self.architecture = TabPFNArchitecture(generation)

    def download(self) -> Path:
        from huggingface_hub import constants
        from tabpfn.constants import ModelVersion
        from tabpfn.model_loading import download_model, resolve_model_path

        path: Path = resolve_model_path(None, "regressor", self.generation)[0][0]
        if path.exists():
            return path
        if constants.HF_HUB_OFFLINE:  # the package's licence check would go online regardless
            raise UnavailableError(f"{path} is missing and HF_HUB_OFFLINE is set; unset it, {WITHOUT_DOWNLOAD}")
        with mock.patch.dict(os.environ, TABPFN_NO_BROWSER="1"):
            errors = download_model(
                path, version=ModelVersion(self.generation), which="regressor", model_name=path.name
            )
        if errors == "ok":
            return path
        raise self._explain(errors[0], path) from errors[0]

    def _explain(self, error: Exception, path: Path) -> UnavailableError:
        # The package reports any failure to reach the hub as a gate; the cause tells the two apart.
        cause = error.__cause__ or error
        status = getattr(cause, "code", None) or getattr(getattr(cause, "response", None), "status_code", None)
        if "TABPFN_TOKEN" in str(error) or status == HTTPStatus.UNAUTHORIZED:
            return UnavailableError(
                f"TabPFN {self.generation} is behind a licence gate; accept it at https://ux.priorlabs.ai and "
                "set TABPFN_TOKEN to your API key (and HF_TOKEN, if the hub asks for a login)"
            )
        return UnavailableError(
            f"could not download {path.name} ({summary(cause)}); check the network, {WITHOUT_DOWNLOAD}"
        )

    def load(self, checkpoint: Path, device: str) -> Any:
        from tabpfn import TabPFNRegressor

        estimator = TabPFNRegressor(
            model_path=str(checkpoint),
            n_estimators=1,
            device=device,
            inference_precision=torch.float32,  # "auto" means bfloat16, on recent CPUs too
            memory_saving_mode=False,
            fit_mode=FIT_MODE,
            ignore_pretraining_limits=True,  # lifts the cap of 1,000 rows on a CPU
            random_state=0,
        )
        estimator._initialize_model_variables()  # left to `fit`, a bad checkpoint would look like a bad table
        found = type(estimator.models_[0]).__module__.rpartition(".")[2]
        if found != self.architecture.module_name:
            raise InputError(f"it holds a {found} network, not {self.architecture.module_name}")
        return estimator

    def load_default(self, checkpoint: Path, device: str) -> Any:
        from tabpfn import TabPFNRegressor

        return TabPFNRegressor(model_path=str(checkpoint), device=device, ignore_pretraining_limits=True)

    def replay(self, estimator: Any, X: NDArray[Any], y: NDArray[Any], X_query: NDArray[Any]) -> Replay:
        network = estimator.fit(X, y).models_[0].requires_grad_(False)
        with capture_call(network) as call:
            prediction = estimator.predict(X_query)
        features, captured = call.args
        temperature = getattr(estimator, "softmax_temperature_", estimator.softmax_temperature)
        means = bucket_means(estimator.znorm_space_bardist_.borders).to(captured)

        def logits(labels: torch.Tensor) -> torch.Tensor:
            return network(features, labels.reshape(captured.shape), **call.kwargs)[:, 0]

        def head(values: torch.Tensor) -> torch.Tensor:
            return (values / temperature).softmax(-1) @ means

        return Replay(lambda labels: head(logits(labels)), captured.reshape(-1), prediction, logits, head)
