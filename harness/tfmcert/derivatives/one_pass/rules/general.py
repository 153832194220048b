"""Any operation that autograd can differentiate twice. Slower than a rule of its own, and as exact."""

import torch

from tfmcert.derivatives.one_pass.steps import Operation
from tfmcert.derivatives.one_pass.workspace import Gram

TILES_AT_ONCE = 2
"""Directions are batched until the operation's largest tensor has this size."""


def apply(operation: Operation) -> None:
    """Reverse mode only: torch's forward mode is missing for some operations and wrong for others."""
    duals = operation.duals
    inputs = [dual.value.detach().requires_grad_() for dual in duals]
    output = operation.apply(inputs)
    if not output.requires_grad:
        operation.out.zero_()
        return
    largest = max(tensor.numel() for tensor in (output, *inputs))
    chunks = operation.threads.slices(operation.out.shape[-1], max(1, largest // TILES_AT_ONCE))

    def along_tangents(pullbacks: tuple[torch.Tensor, ...], targets: list[torch.Tensor]) -> list[torch.Tensor]:
        """The gradient of sum(pullback * tangent) with respect to each target, for every direction."""
        results = [operation.out.new_zeros(*target.shape, operation.out.shape[-1]) for target in targets]
        live = [(p, dual.tangent) for p, dual in zip(pullbacks, duals, strict=True) if p.requires_grad]
        for chunk in chunks if live else ():
            directions = [tangent[..., chunk].movedim(-1, 0).to(pullback) for pullback, tangent in live]
            gradients = torch.autograd.grad(
                [p for p, _ in live],
                targets,
                directions,
                retain_graph=True,
                allow_unused=True,
                is_grads_batched=True,
            )
            for result, gradient in zip(results, gradients, strict=True):
                if gradient is not None:
                    result[..., chunk] = gradient.movedim(0, -1)
        return results

    def pull_back(adjoint: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(output, inputs, adjoint, create_graph=True, materialize_grads=True)

    # A pullback is linear in the adjoint, so differentiating it there pushes the tangents forward.
    placeholder = torch.zeros_like(output, requires_grad=True)
    operation.out.copy_(along_tangents(pull_back(placeholder), [placeholder])[0])
    if operation.adjoint is None:
        return

    def add(term: tuple[int, torch.Tensor, torch.Tensor], gram: Gram) -> None:
        gram.add_cross_for(*term)

    for query, adjoint in enumerate(operation.adjoint):
        sources = along_tangents(pull_back(adjoint.to(output) / 2), inputs)  # The Gram sum adds the transpose.
        operation.threads.each([(query, Z, dual.tangent) for Z, dual in zip(sources, duals, strict=True)], add)
        del sources
