"""Run a label map once, and record its label-dependent operations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tfmcert.derivatives.attention import EagerAttention
from tfmcert.derivatives.evaluation import LabelFunction, detached, evaluate_with_graph
from tfmcert.derivatives.one_pass import rules
from tfmcert.derivatives.one_pass.steps import Locator, Operand, Place, Step, TangentRule, Tape, UnsupportedError

# MERGED
# The adjoint of every curved step, by one ordinary backward pass per query.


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


def record(g: LabelFunction, y: torch.Tensor, *, block_scores: bool) -> Tape:
    labels = y.detach().clone().requires_grad_()
    recorder = _Recorder(labels)
    with recorder.locator.watching(), _WholeLayers(recorder, block_scores, labels), recorder:
        predictions = evaluate_with_graph(g, labels, may_be_flat=block_scores)
    recorder.note_edges()
    steps = _needed_for(Place.of(predictions), recorder.steps)
    curved = [step for step in steps if id(step) in recorder.edges]
    for step in curved:
        step.is_curved = True
    gradients = labels.new_zeros(len(predictions), len(labels))
    edges = [recorder.edges[id(step)] for step in curved]
    differentiate = partial(fill_adjoints, predictions, labels, curved, edges, gradients)
    return Tape(Place.of(labels), steps, gradients, differentiate, recorder.roundoff)


class _Recorder(TorchDispatchMode):
    """Sees every kernel below autograd, after the Python has run, so data-dependent branches are no obstacle."""

    def __init__(self, labels: torch.Tensor) -> None:
        super().__init__()
        self.locator = Locator()
        self.steps: list[Step] = []
        self.edges: dict[int, tuple[GradientEdge, Place]] = {}
        self.roundoff = torch.finfo(labels.dtype).eps
        # Holding the storages keeps their addresses, which name them, from being reused.
        self._dependent = {_address(labels): labels.untyped_storage()}
        self._readers: dict[int, list[Operand]] = defaultdict(list)
        self._awaiting_edge: list[tuple[Step, torch.Tensor]] = []
        self._inside_layer = False

    def depends_on_labels(self, value: Any) -> bool:
        """By autograd's account, so that `detach` and `no_grad` mean here what they mean there."""
        is_tracked = isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()
        return is_tracked and value.numel() > 0 and _address(value) in self._dependent

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._inside_layer or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        in_place = func._schema.is_mutable
        dependent = any(map(self.depends_on_labels, tree_leaves((args, kwargs))))
        operands = self._operands(args, kwargs) if dependent else None
        if in_place:
            self._preserve_values(kwargs.get("out", args[0]))
        result = func(*args, **kwargs)
        if operands:
            function = rules.out_of_place(func) if in_place else func
            rule = rules.choose(function, [isinstance(a, Operand) and bool(a.place) for a in operands[0]], kwargs)
            several = not isinstance(result, torch.Tensor)
            for index, output in enumerate(tree_leaves(result)):
                self._add(_selecting(function, index) if several else function, *operands, rule, output, in_place)
        return result

    def as_one_step(self, function: Callable[..., torch.Tensor], rule: TangentRule, *args: Any) -> torch.Tensor:
        self._inside_layer = True
        try:
            operands = self._operands(args, {})
            output = function(*args)
            if any(map(self.depends_on_labels, args)):
                self._add(function, *operands, rule, output, in_place=False)
            return output
        finally:
            self._inside_layer = False

    def _operands(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def remember(tensor: torch.Tensor) -> Operand:
            operand = Operand(tensor.detach(), Place.of(tensor) if self.depends_on_labels(tensor) else None)
            self._readers[_address(tensor)].append(operand)
            return operand

        self.note_edges()
        return tree_map_only(torch.Tensor, remember, args), tree_map_only(torch.Tensor, remember, kwargs)

    def _preserve_values(self, overwritten: Any) -> None:
        for tensor in tree_leaves(overwritten):
            for operand in self._readers.pop(_address(tensor), ()):
                operand.value = operand.value.clone()

    def _add(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        rule: TangentRule,
        output: Any,
        in_place: bool,
    ) -> None:
        if not isinstance(output, torch.Tensor) or not output.numel():
            return
        if output.is_complex() or output.dtype in (torch.float16, torch.bfloat16):
            raise UnsupportedError(f"the map computes in {output.dtype}")
        is_alias = not in_place and _address(output) in self._dependent
        if is_alias or not output.is_floating_point():
            return
        step = Step(function, args, kwargs, rule, Place.of(output), in_place, self.locator.site(rule.kind or ""))
        self.steps.append(step)
        self._dependent[_address(output)] = output.untyped_storage()
        self.roundoff = max(self.roundoff, torch.finfo(output.dtype).eps)
        if rule.kind:
            self._awaiting_edge.append((step, output))

    def note_edges(self) -> None:
        """Autograd attaches an output to its graph after we have seen it, and the next step may detach it."""
        for step, output in self._awaiting_edge:
            owner = output if output._base is None else output._base  # a write through a view is the base's
            if owner.grad_fn is not None:
                self.edges[id(step)] = get_gradient_edge(owner), Place.of(owner)
        self._awaiting_edge.clear()


class _WholeLayers(EagerAttention):
    """Attention and normalization are one step each, before torch breaks them into kernels."""

    def __init__(self, recorder: _Recorder, block_scores: bool, labels: torch.Tensor) -> None:
        super().__init__(block_scores=block_scores, labels=labels)
        self._recorder = recorder

    def run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if func in (F.layer_norm, F.rms_norm):
            arguments = rules.normalization.arguments(*args, **kwargs, centre=func is F.layer_norm)
            if not any(map(self._recorder.depends_on_labels, arguments[1:])):
                return self._recorder.as_one_step(rules.normalization.normalize, rules.NORMALIZATION, *arguments)
        return func(*args, **kwargs)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        if self._recorder.depends_on_labels(mask):
            return super().attend(query, key, value, mask, scale)
        return self._recorder.as_one_step(rules.attention.attend, rules.ATTENTION, query, key, value, mask, scale)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _selecting(function: Callable[..., Any], index: int) -> Callable[..., Any]:
    return lambda *args, **kwargs: tree_leaves(function(*args, **kwargs))[index]


def _needed_for(predictions: Place, steps: list[Step]) -> list[Step]:
    needed, kept = {predictions.storage}, []
    for step in reversed(steps):
        if step.output.storage in needed:
            kept.append(step)
            needed.update(place.storage for place in step.inputs)
    return kept[::-1]
