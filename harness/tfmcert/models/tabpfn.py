"""TabPFN v2 to v3.5. The readout is a tempered softmax over label buckets, times the buckets' means."""

import copy
import dataclasses
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

from tfmcert.errors import InputError, UnavailableError, unknown
from tfmcert.estimator import merged
from tfmcert.geometry.manifold import Array
from tfmcert.models.adapter import LEVELS, ROLES, Adapter, Config, Forecast, Replay, capture_call
from tfmcert.models.calls import KeptWeights, Patch, stamp
from tfmcert.models.hub import WITHOUT_DOWNLOAD, failed_download
from tfmcert.models.tabpfn_architecture import TabPFNArchitecture, bucket_means, hashes_rounding_errors

FIT_MODE = "fit_preprocessors"
"""With a key-value cache, `predict` would not pass the labels to the network at all."""
NO_FINGERPRINT = "switched off, since it hashes values whose last digits depend on the processor"


class TabPFN(Adapter):
    package = "tabpfn"
    architecture: TabPFNArchitecture
    class_prefix = "TabPFN"
    reserved = ("model_path", "device")
    dtype_options = ("inference_precision",)
    ensemble_only = ("tuning_config",)
    member_settings = MappingProxyType(
        dict(
            n_estimators=1,
            inference_precision=torch.float32,  # "auto" means bfloat16, on recent CPUs too
            memory_saving_mode=False,
            fit_mode=FIT_MODE,
        )
    )
    inference = MappingProxyType(dict(fit_mode=FIT_MODE))
    pinned_options = MappingProxyType(dict(inference_precision="float32"))
    has_distribution = has_presets = True
    token_variable = "TABPFN_TOKEN"

    def __init__(self, generation: str) -> None:
        self.generation = generation
        self.versions = ">=9.0" if generation == "v3.5" else ">=8.1"  # Releases before 8.1 send telemetry.
        self.architectures = {task: TabPFNArchitecture(generation, task) for task in ROLES}

    def download(self) -> Path:
        return _fetch(self.generation, ROLES[self.task])

    def check_options(self, options: Config) -> dict[str, Any]:
        from tabpfn.inference_config import InferenceConfig

        if not isinstance(config := options.get("inference_config", {}), dict):
            raise InputError("inference_config must be a table, as in { FINGERPRINT_FEATURE = false }")
        fields = [field.name for field in dataclasses.fields(InferenceConfig)]
        for name in config.keys() - set(fields):
            raise unknown("key of TabPFN's inference_config", name, fields)
        return super().check_options(options)

    def arguments(self, checkpoint: Path, device: str) -> dict[str, Any]:
        return dict(model_path=str(checkpoint), device=device)

    def load(self, checkpoint: Path, device: str) -> Any:
        # On wide tables, the releases that take only a number here raise it, even when it was given.
        scaling = {"auto_scale_n_estimators": False} if self._raises_given_ensemble_size() else {}
        return self._load(checkpoint, device, {"random_state": 0} | self.member_options | scaling)

    def load_default(self, checkpoint: Path, device: str) -> Any:
        return self._load(checkpoint, device, self.checked_options)

    def _raises_given_ensemble_size(self) -> bool:
        defaults = self.estimator_class().get_params()
        return "auto_scale_n_estimators" in defaults and defaults["n_estimators"] != "auto"

    def _load(self, checkpoint: Path, device: str, options: Config) -> Any:
        # This lifts the cap of 1,000 rows on a CPU.
        estimator = self.construct(checkpoint, device, {"ignore_pretraining_limits": True, **options})
        # Left to `fit`, a bad checkpoint would look like a bad table. The copy keeps `estimator` unfitted.
        probe = copy.copy(estimator)
        probe._initialize_model_variables()
        found = type(probe.models_[0]).__module__.rpartition(".")[2]
        if found != self.architecture.module_name:
            raise InputError(f"it holds a {found} network, not {self.architecture.module_name}")
        if self.task == "classification" and not probe.configs_[0].max_num_classes:
            raise InputError("it does not hold a classifier")
        if not self._user_chose_fingerprint and hashes_rounding_errors(probe.inference_config_, probe.n_estimators):
            estimator.inference_config = merged(options.get("inference_config", {}), {"FINGERPRINT_FEATURE": False})
        return estimator

    @property
    def _user_chose_fingerprint(self) -> bool:
        return "FINGERPRINT_FEATURE" in self.checked_options.get("inference_config", {})

    def departures(self, checkpoint: Path, device: str, *, default: bool) -> dict[str, str]:
        estimator = (self.load_default if default else self.load)(checkpoint, device)
        adjusted = not self._user_chose_fingerprint and "FINGERPRINT_FEATURE" in (estimator.inference_config or {})
        return {"row fingerprint": NO_FINGERPRINT} if adjusted else {}

    @staticmethod
    def loader_patches(kept: KeptWeights) -> list[Patch]:
        from tabpfn import model_loading

        def load(real: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            key = stamp(keywords.get("path") or arguments[0]), repr((arguments, keywords))
            return kept.load(key, partial(real, *arguments, **keywords))

        return [(model_loading, "load_model", load)]

    def device_of(self, estimator: Any) -> str:
        from tabpfn.utils import infer_devices

        return str(infer_devices(estimator.device)[0])

    def network_of(self, estimator: Any) -> torch.nn.Module:
        return estimator.models_[0]

    def forecast(self, estimator: Any, X: Array, y: Array) -> Forecast:
        full = estimator.predict(X, output_type="full", quantiles=LEVELS.tolist())
        buckets = copy.deepcopy(full["criterion"])  # scoring adds to a running total that it keeps
        losses = buckets(full["logits"].to(buckets.borders), torch.as_tensor(y).to(buckets.borders))
        points = {name: full[name] for name in ("mean", "median", "mode")}
        return Forecast(np.stack(full["quantiles"], axis=1), -losses.cpu().numpy(), points)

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


def _fetch(generation: str, role: str) -> Path:
    """Through the package's own licence check, and into its own cache."""
    from huggingface_hub import constants
    from tabpfn.constants import ModelVersion
    from tabpfn.model_loading import download_model, resolve_model_path

    path: Path = resolve_model_path(None, role, generation)[0][0]
    if path.exists():
        return path
    if constants.HF_HUB_OFFLINE:  # the package's licence check would go online regardless
        raise UnavailableError(f"{path} is missing and HF_HUB_OFFLINE is set; unset it, {WITHOUT_DOWNLOAD}")
    # The package would copy the user's key into its default cache, a folder that workflows upload.
    with mock.patch.dict(os.environ, TABPFN_NO_BROWSER="1"), mock.patch("tabpfn.browser_auth.save_token"):
        errors = download_model(path, version=ModelVersion(generation), which=role, model_name=path.name)
    if errors == "ok":
        return path
    raise _explain(errors[0], generation, path.name) from errors[0]


def _explain(error: Exception, generation: str, name: str) -> UnavailableError:
    if "TABPFN_TOKEN" in str(error):
        return UnavailableError(
            f"TabPFN {generation} is behind a licence gate; accept it at https://ux.priorlabs.ai and "
            "set TABPFN_TOKEN to your API key (and HF_TOKEN, if the hub asks for a login)"
        )
    # The package calls any failure to reach the model's card a gate, and then the cause tells what it was.
    # It gives no cause only where the hub refused the file itself.
    if "HF_TOKEN" in str(error) and not error.__cause__:
        return UnavailableError(
            f"the download of {name} was refused (HTTP 401 or 403); accept the model's terms on the hub "
            f"and set HF_TOKEN to a key that may read it, {WITHOUT_DOWNLOAD}"
        )
    return failed_download(name, error)
