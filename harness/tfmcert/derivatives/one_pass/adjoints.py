"""The adjoint of every curved step, by one ordinary backward pass per query."""

from collections.abc import Sequence

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tfmcert.derivatives.evaluation import detached
from tfmcert.derivatives.one_pass.steps import Place, Step


def fill_adjoints(
    predictions: torch.Tensor,
    labels: torch.Tensor,
    steps: list[Step],
    edges: Sequence[tuple[GradientEdge, Place]],
    gradients: torch.Tensor,
    queries: list[int],
) -> None:
    """Gives each step its adjoints for `queries`, and fills their rows of `gradients`."""
    for step in steps:
        step.adjoint = None
    targets = [get_gradient_edge(labels), *(edge for edge, _ in edges)]
    for row, query in enumerate(queries):
        gradient, *adjoints = torch.autograd.grad(predictions[query], targets, retain_graph=True, allow_unused=True)
        if gradient is None:
            raise detached()
        gradients[query] = gradient
        for step, (_, owner), adjoint in zip(steps, edges, adjoints, strict=True):
            if adjoint is None:
                continue
            if owner != step.output:
                mirror = adjoint.new_empty(owner.capacity, 1)
                owner.within(mirror).copy_(adjoint[..., None])
                adjoint = step.output.within(mirror)[..., 0]
            if step.adjoint is None:
                step.adjoint = labels.new_zeros(len(queries), *step.output.shape)
            step.adjoint[row] = adjoint
