"""TabFM 1.0. The readout is the network's scalar regression output."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from tfmcert.errors import InputError
from tfmcert.models import hub
from tfmcert.models.adapter import Adapter, Architecture, Config, Replay, Size, capture_call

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


class TabFMArchitecture(Architecture):
    sizes = SIZES
    checkpoint_name = "tabfm"
    gains = ("ln.weight", "ln_w.weight")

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
    architecture = TabFMArchitecture()

    def download(self) -> Path:
        hub.fetch("google/tabfm-1.0.0-pytorch", "regression/config.json")
        return hub.fetch("google/tabfm-1.0.0-pytorch", "regression/model.safetensors").parent

    def load(self, checkpoint: Path, device: str) -> Any:
        return _regressor(checkpoint, dict(device=device, dtype=torch.float32), n_estimators=1, norm_methods="none")

    def load_default(self, checkpoint: Path, device: str) -> Any:
        return _regressor(checkpoint, dict(device=device))

    def replay(self, estimator: Any, X: NDArray[Any], y: NDArray[Any], X_query: NDArray[Any]) -> Replay:
        network = estimator.model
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


def _regressor(checkpoint: Path, loading: Config, **settings: Any) -> Any:
    from tabfm import TabFMRegressor, tabfm_v1_0_0_pytorch

    if not checkpoint.is_dir():
        raise InputError("a TabFM checkpoint is a folder; give the one that holds model.safetensors")
    network = tabfm_v1_0_0_pytorch.load("regression", str(checkpoint), use_cache=False, **loading)
    estimator = TabFMRegressor(network.requires_grad_(False), **settings)
    # The package imputes missing values in a frame, and refuses them in an array.
    fit, predict = estimator.fit, estimator.predict
    estimator.fit = lambda X, y: fit(pd.DataFrame(X), y)
    estimator.predict = lambda X: predict(pd.DataFrame(X))
    return estimator
