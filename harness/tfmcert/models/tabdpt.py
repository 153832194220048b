"""TabDPT 1.2 and 1.3. The readout is a softmax over label bins, times the bins' centres."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from tfmcert.models import hub
from tfmcert.models.adapter import Adapter, Architecture, Config, Replay, Size, capture_call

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
    sizes = SIZES
    gains = ("q_norm.weight", "k_norm.weight")

    def __init__(self, version: str) -> None:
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
    package = "tabdpt"
    ddof = 1
    label_dtype = np.float32
    scale_epsilon = 1e-6

    def __init__(self, version: str) -> None:
        self.version = version
        self.versions = f"=={version}.*"  # each minor release loads only its own checkpoints
        self.architecture = TabDPTArchitecture(version)

    def download(self) -> Path:
        return hub.fetch("Layer6/TabDPT", f"tabdpt{self.version.replace('.', '_')}.safetensors")

    def load(self, checkpoint: Path, device: str) -> Any:
        from tabdpt import TabDPTRegressor

        estimator = TabDPTRegressor(
            model_weight_path=str(checkpoint), device=device, use_flash=False, compile=False, verbose=False
        )
        # The ensemble, over feature orderings, is an argument of `predict`. One member keeps their own order.
        predict = estimator.predict
        estimator.predict = lambda X: predict(X, n_ensembles=1, batch_size=len(X))
        return estimator

    def load_default(self, checkpoint: Path, device: str) -> Any:
        from tabdpt import TabDPTRegressor

        return TabDPTRegressor(model_weight_path=str(checkpoint), device=device, verbose=False)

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
