"""What differs between the miniatures in training: the batched forward pass and the starting point."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tfmcert.models.tabdpt import bin_mean
from tfmcert.models.tabpfn_architecture import TabPFNArchitecture, bucket_means
from tfmcert.models.weights import resolve

TEMPERATURE = 0.9
"""TabPFN, TabICL and TabFM divide their logits by it."""
TABPFN_BORDERS = TabPFNArchitecture("v3").borders("miniature")
TABPFN_BUCKET_MEANS = bucket_means(TABPFN_BORDERS)


@dataclass(frozen=True)
class Recipe:
    predict: Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]
    """(network, features (tasks, rows, width), labels (tasks, context)) to the readout (tasks, queries),
    or to a classifier's logits (tasks, queries, outputs)."""
    initialize: Callable[[Any], None] = lambda _: None
    steps: int = 0
    gaussian: bool = False
    """Leave warped labels and outliers out of the prior. They reward reshaping each label on its own, and on wide
    tables the smallest networks then learn that in place of inferring which features matter."""
    classes: int = 0
    """The most classes in a task. Zero means regression."""
    buckets: bool = False
    """`predict` gives the logits of TabPFN's buckets, and their distribution is trained along with its mean."""
    rough: bool = False
    """Round some columns to a few levels, and leave some cells missing."""
    classifier: "Recipe | None" = None
    """Where one network serves both tasks, this takes every third step."""


def _tabicl(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return network(X, y).mean(-1)


def _tabicl_logits(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return network(X, y) / TEMPERATURE


def _tabpfn(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return _tabpfn_logits(network, X, y).softmax(-1) @ TABPFN_BUCKET_MEANS


def _tabpfn_logits(network: Any, X: torch.Tensor, y: torch.Tensor, **task: str) -> torch.Tensor:
    return network(X.transpose(0, 1).contiguous(), y.T.contiguous(), **task).transpose(0, 1) / TEMPERATURE


def _tabfm(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return _tabfm_outputs(network, X, y)[..., 0]


def _tabfm_logits(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return _tabfm_outputs(network, X, y) / TEMPERATURE


def _tabfm_outputs(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    tasks, context = y.shape
    padded = torch.nn.functional.pad(y, (0, X.shape[1] - context))
    return network(X, padded, torch.full((tasks,), context))[:, context:]


def _tabdpt(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return bin_mean(network, _tabdpt_logits(network, X, y))


def _tabdpt_logits(network: Any, X: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Shape (tasks, queries, class logits and then bins)."""
    # Each feature slot has its own weights. Real tables fill the first slots, with gaps for constant columns.
    tasks, rows, width = X.shape
    reach = min(network.num_features, width + int(torch.rand(()) ** 3 * network.num_features))
    slots = torch.rand(tasks, reach).argsort(-1)[:, None, :width].expand(-1, rows, -1)
    padded = torch.zeros(tasks, rows, network.num_features).scatter_(2, slots, X)
    return network.eval()(padded, y, torch.tensor([width])).transpose(0, 1)


# With keys that start equal to the queries, attention between rows starts as a kernel smoother.
# From independent ones these small networks spend thousands of steps at chance.


def _initialize_tabicl(network: Any) -> None:
    for block in network.icl_predictor.tf_icl.blocks:
        queries, keys, _ = block.attn.in_proj_weight.chunk(3)
        keys.copy_(queries)


def _initialize_tabpfn_v3(network: Any) -> None:
    for block in network.icl_blocks:
        attention = block.icl_attention
        _share_first_head(attention.q_projection.weight, attention.k_projection.weight, attention.num_heads)


def _initialize_tabpfn_v3_5(network: Any) -> None:
    _initialize_tabpfn_v3(network)
    decoder = network.heads.many_class_decoder
    decoder.k_projection.load_state_dict(decoder.q_projection.state_dict())
    # The learned scale of the scores starts positive, or near rows would be the ones to be ignored.
    for attention in (decoder, *(block.icl_attention for block in network.icl_blocks)):
        attention.softmax_scaling_layer.base_mlp[-1].weight.zero_()
        attention.softmax_scaling_layer.base_mlp[-1].bias.fill_(0.7)
    # A cell's embedding starts smooth in its value: low frequencies, and little of the waves in its rank.
    cells = network.x_embed
    cells.fourier.frequencies.normal_(0.0, 0.4)
    cells.fourier.in_linear.weight.mul_(0.3)
    cells.metadata_linear.weight[:, : cells.group_size].mul_(4)
    cells.metadata_linear.weight[:, cells.group_size :].mul_(0.2)
    # Labels are normalized after their embedding. Beside a large bias, which is then taken off, they stay linear.
    for stage in ("col", "icl"):
        encoder, norm = getattr(network, f"{stage}_y_encoder"), getattr(network, f"{stage}_y_layernorm")
        offset = torch.nn.functional.layer_norm(encoder.regression.bias, norm.normalized_shape)
        encoder.regression.weight.mul_(0.4)
        encoder.regression.bias.copy_(offset)
        encoder.multiclass.embedding.weight.mul_(0.3).add_(offset)
        norm.bias.copy_(-offset)


def _initialize_tabpfn_v2_6(network: Any) -> None:
    network.target_embedder.weight.mul_(0.3)  # or the first normalization saturates the labels
    for block in network.blocks:
        attention = block.per_column_attention_between_cells
        attention.q_projection.weight.mul_(2)
        _share_first_head(attention.q_projection.weight, attention.k_projection.weight, attention.num_heads)


def _share_first_head(queries: torch.Tensor, keys: torch.Tensor, heads: int) -> None:
    """TabPFN's query rows read only the first key head, so every query head starts from that one."""
    queries.copy_(queries.chunk(heads)[0].repeat(heads, 1))
    keys.copy_(queries)


def _initialize_tabfm(network: Any) -> None:
    network.cell_embedder.fourier_frequencies.mul_(0.5)
    for name, parameter in network.named_parameters():
        if name.endswith(("post_attn_ln.weight", "post_ff_ln.weight")):
            parameter.fill_(0.3)  # at one, each untrained branch drowns the features that it is added to
        elif name.endswith(("cls_tokens", "ind_vectors")):
            parameter.normal_(0.0, 0.2)
    for block in network.icl_predictor.tf_icl.blocks:
        block.attn.k_proj.load_state_dict(block.attn.q_proj.state_dict())


def _initialize_tabdpt(network: Any) -> None:
    torch.nn.init.orthogonal_(network.encoder.weight)
    network.encoder.bias.zero_()
    for encoder in network.y_encoders:
        encoder[0].weight.mul_(0.3)  # or its normalization saturates the labels
    for layer in network.transformer_encoder:
        torch.nn.init.orthogonal_(layer.q_proj.weight)
        layer.k_proj.weight.copy_(layer.q_proj.weight)


RECIPES = {
    "tabicl-v2": Recipe(_tabicl, _initialize_tabicl, steps=1800, gaussian=True),
    "tabpfn-v3": Recipe(_tabpfn, _initialize_tabpfn_v3, steps=3600, gaussian=True),
    "tabpfn-v3.5": Recipe(
        partial(_tabpfn_logits, task_type="regression"),
        _initialize_tabpfn_v3_5,
        steps=3000,
        gaussian=True,
        buckets=True,
        rough=True,
        classifier=Recipe(partial(_tabpfn_logits, task_type="multiclass"), classes=16, rough=True),
    ),
    "tabpfn-v2.6": Recipe(_tabpfn, _initialize_tabpfn_v2_6, steps=1500, gaussian=True),
    "tabfm": Recipe(_tabfm, _initialize_tabfm, steps=1400, gaussian=True),
    "tabdpt-v1.2": Recipe(_tabdpt, _initialize_tabdpt, steps=2400),
}


def _from_regressor(model: str, then: Callable[[Any], None]) -> Callable[[Any], None]:
    """A classifier starts from the body of its regression miniature, which already compares rows."""

    def initialize(network: Any) -> None:
        own, body = network.state_dict(), resolve(model, "miniature").tensors()
        shared = {name: value for name, value in body.items() if name in own and own[name].shape == value.shape}
        network.load_state_dict(shared, strict=False)
        then(network)

    return initialize


def _adapt_tabicl(network: Any) -> None:
    network.icl_predictor.y_encoder.weight.normal_(0.0, 0.5)


def _adapt_tabpfn_v3(network: Any) -> None:
    # The decoder attends to the context's labels. With keys equal to its queries, it starts as a kernel smoother.
    decoder = network.many_class_decoder
    decoder.k_projection.load_state_dict(decoder.q_projection.state_dict())
    network.col_y_encoder.embedding.weight.mul_(0.25)
    network.icl_y_encoder.embedding.weight.mul_(0.25)


def _adapt_tabpfn_v2_6(network: Any) -> None:
    # The class index enters as a number. This centres it on one half, where two classes look like scaled labels.
    network.target_embedder.bias.sub_(network.target_embedder.weight[:, 0], alpha=0.5)


def _adapt_tabfm(network: Any) -> None:
    network.cell_embedder.y_embedder_lookup.weight.mul_(0.1)
    network.icl_predictor.y_encoder.projection.weight.normal_(0.0, 0.5)


def _adapt_tabdpt(network: Any) -> None:
    # The class index enters an MLP as a number, so its units are given bends among the first classes.
    for first, _, second, _ in network.y_encoders:
        units = torch.arange(first.out_features)
        slopes = 2.0 - 4.0 * (units % 2)
        first.weight.copy_(slopes[:, None])
        first.bias.copy_(-slopes * (units // 2 + 0.5))
        second.reset_parameters()


CLASSIFIER_RECIPES = {
    model: Recipe(logits, _from_regressor(model, initialize), steps, classes=classes)
    for model, logits, initialize, steps, classes in [
        ("tabicl-v2", _tabicl_logits, _adapt_tabicl, 700, 10),
        ("tabpfn-v3", _tabpfn_logits, _adapt_tabpfn_v3, 500, 16),
        ("tabpfn-v2.6", _tabpfn_logits, _adapt_tabpfn_v2_6, 700, 10),
        ("tabfm", _tabfm_logits, _adapt_tabfm, 450, 10),
        ("tabdpt-v1.2", _tabdpt_logits, _adapt_tabdpt, 1000, 16),
    ]
}
