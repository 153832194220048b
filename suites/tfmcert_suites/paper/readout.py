"""A prediction with its nonlinear head replaced by a frozen linear functional of the logits (appendix C.1)."""

from collections.abc import Callable

import torch

from tfmcert.derivatives.evaluation import LabelFunction, strict_arithmetic
from tfmcert.errors import AssumptionError, InputError
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, Values
from tfmcert.models.model import replay_of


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


def _certify_before_the_head(case: Case) -> Values:
    replay = replay_of(case.adapted)
    if replay.logits is None or replay.head is None:
        raise InputError(f"{case.setting.model} has no nonlinear head, so its certificates are those of its output")
    found = case.certify(before_the_head(replay.logits, replay.head, case.y))
    if found.verdict == "undecided":
        raise AssumptionError(f"before the head, {found.reason}")
    shares = {"head_a_t_share": found.a_t_share, "head_x_sep_share": found.x_sep_share}
    return {"head_joint": found.verdict == "joint", **(shares if case.setting.stop_above is None else {})}


MEASUREMENT = Measurement(
    name="readout-head",
    meaning="The certificates of a frozen linear functional of the logits.",
    methods=DERIVATIVES,
    figures=(
        Figure("head_joint", "the fraction of contexts that are joint before the head"),
        Figure("head_a_t_share", "A_T share before the head"),
        Figure("head_x_sep_share", "X_sep share before the head"),
    ),
    run=_certify_before_the_head,
)
