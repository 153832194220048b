"""The classifier miniatures. Each starts from the body of its regression miniature, which already compares rows."""

from collections.abc import Callable
from typing import Any

import torch

from tfmcert.models.weights import resolve
from tfmcert.training.recipes import Recipe, tabdpt_outputs, tabfm_outputs

TEMPERATURE = 0.9
"""TabPFN, TabICL and TabFM divide their logits by it."""


def _tabicl(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return network(X, y) / TEMPERATURE


def _tabpfn(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return network(X.transpose(0, 1).contiguous(), y.T.contiguous()).transpose(0, 1) / TEMPERATURE


def _tabfm(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return tabfm_outputs(network, X, y) / TEMPERATURE


def _tabdpt(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return tabdpt_outputs(network, X, y).transpose(0, 1)


def _from_regressor(model: str, then: Callable[[Any], None]) -> Callable[[Any], None]:
    def initialize(network: Any) -> None:
        own, body = network.state_dict(), resolve(model, "miniature").tensors()
        shared = {name: value for name, value in body.items() if name in own and own[name].shape == value.shape}
        network.load_state_dict(shared, strict=False)
        then(network)

    return initialize


def _initialize_tabicl(network: Any) -> None:
    network.icl_predictor.y_encoder.weight.normal_(0.0, 0.5)


def _initialize_tabpfn_v3(network: Any) -> None:
    # The decoder attends to the context's labels. With keys equal to its queries, it starts as a kernel smoother.
    decoder = network.many_class_decoder
    decoder.k_projection.load_state_dict(decoder.q_projection.state_dict())
    network.col_y_encoder.embedding.weight.mul_(0.25)
    network.icl_y_encoder.embedding.weight.mul_(0.25)


def _initialize_tabpfn_v2_6(network: Any) -> None:
    # The class index enters as a number. This centres it on one half, where two classes look like scaled labels.
    network.target_embedder.bias.sub_(network.target_embedder.weight[:, 0], alpha=0.5)


def _initialize_tabfm(network: Any) -> None:
    network.cell_embedder.y_embedder_lookup.weight.mul_(0.1)
    network.icl_predictor.y_encoder.projection.weight.normal_(0.0, 0.5)


def _initialize_tabdpt(network: Any) -> None:
    # The class index enters an MLP as a number, so its units are given bends among the first classes.
    for first, _, second, _ in network.y_encoders:
        units = torch.arange(first.out_features)
        slopes = 2.0 - 4.0 * (units % 2)
        first.weight.copy_(slopes[:, None])
        first.bias.copy_(-slopes * (units // 2 + 0.5))
        second.reset_parameters()


CLASSIFIER_RECIPES = {
    "tabicl-v2": Recipe(_tabicl, _from_regressor("tabicl-v2", _initialize_tabicl), steps=700, classes=10),
    "tabpfn-v3": Recipe(_tabpfn, _from_regressor("tabpfn-v3", _initialize_tabpfn_v3), steps=500, classes=16),
    "tabpfn-v2.6": Recipe(_tabpfn, _from_regressor("tabpfn-v2.6", _initialize_tabpfn_v2_6), steps=700, classes=10),
    "tabfm": Recipe(_tabfm, _from_regressor("tabfm", _initialize_tabfm), steps=450, classes=10),
    "tabdpt-v1.2": Recipe(_tabdpt, _from_regressor("tabdpt-v1.2", _initialize_tabdpt), steps=1000, classes=16),
}
