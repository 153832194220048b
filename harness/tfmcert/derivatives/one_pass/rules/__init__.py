"""One rule per kind of operation, and the choice among them."""

from typing import Any

import torch

from tfmcert.derivatives.one_pass.rules import attention, general, linear, movement, normalization, pointwise
from tfmcert.derivatives.one_pass.steps import TangentRule, UnsupportedError

__all__ = ["ATTENTION", "NORMALIZATION", "attention", "choose", "normalization", "out_of_place"]

ATTENTION = TangentRule(attention.apply, "attention")
NORMALIZATION = TangentRule(normalization.apply, "normalization")

# fmt: off
MOVES = {
    "cat", "stack", "index", "index_select", "gather", "constant_pad_nd", "roll", "flip", "repeat", "tril", "triu",
    "where", "masked_fill", "fill", "zero", "slice_scatter", "select_scatter", "index_put", "clone", "copy",
}
# fmt: on
LINEAR_POINTWISE = {"add", "sub", "rsub", "neg", "_to_copy", "nan_to_num"}


def choose(op: Any, dependent: list[bool], kwargs: dict[str, Any]) -> TangentRule:
    """`dependent` says which positional arguments depend on the labels."""
    name = op.overloadpacket.__name__
    if name in MOVES and not (name == "index_put" and len(dependent) > 3):  # a fourth argument accumulates
        return TangentRule(movement.apply)
    if name in ("mm", "bmm", "addmm") and not kwargs and sum(dependent) == sum(dependent[-2:]) == 1:
        return TangentRule(linear.apply_product)
    if name in ("sum", "mean") and len(dependent) > 1:
        return TangentRule(linear.apply_reduction)
    if name in LINEAR_POINTWISE or (name == "mul" and sum(dependent) == 1) or (name == "div" and not dependent[1]):
        return TangentRule(pointwise.apply)
    if torch.Tag.nondeterministic_seeded in op.tags:
        return TangentRule(_refuse_randomness)
    if torch.Tag.pointwise in op.tags:
        return TangentRule(pointwise.apply, "product" if sum(dependent) > 1 else "activation")
    return TangentRule(general.apply, name.strip("_"))


def out_of_place(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`."""
    name = op.overloadpacket.__name__.removesuffix("_")
    twin = getattr(getattr(torch.ops.aten, name, None), op._overloadname, None)
    if twin is None or twin._schema.is_mutable:
        raise UnsupportedError(f"{op} writes in place and has no out-of-place form")
    return twin


def _refuse_randomness(operation: Any) -> None:
    raise UnsupportedError(f"{operation.function} draws random numbers")
