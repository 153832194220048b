"""A prediction with its nonlinear head replaced by a frozen linear functional of the logits (appendix C.1)."""

from collections.abc import Callable

import torch

from tfmcert.derivatives.precision import strict_arithmetic
from tfmcert.derivatives.products import LabelFunction


def before_the_head(
    logits: LabelFunction, head: Callable[[torch.Tensor], torch.Tensor], y: torch.Tensor
) -> LabelFunction:
    """The functional is the head's gradient at `y`.

    The sensitivities therefore stay as they are, and the Hessian loses exactly the head's own term.
    """
    with strict_arithmetic():
        observed = logits(y).detach().requires_grad_()
        (functional,) = torch.autograd.grad(head(observed).sum(), observed)
    return lambda labels: (logits(labels) * functional).sum(-1)
