"""Run a label map once, and record its label-dependent operations with the layer that each ran in."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tfmcert.derivatives.attention import EagerAttention
from tfmcert.derivatives.evaluation import LabelFunction, detached, evaluate_with_graph
from tfmcert.derivatives.one_pass import rules
from tfmcert.derivatives.one_pass.attention import ATTENTION, attend
from tfmcert.derivatives.one_pass.rules import TangentRule, UnsupportedError

OUTSIDE = "(outside any layer)"
NORMALIZATION = TangentRule(rules.normalization, "normalization")


@dataclass(frozen=True)
class Site:
    """Where in a network an operation ran, for the split of the Hessian by layer."""

    layer: str
    kind: str


@dataclass(frozen=True)
class Place:
    """Where a tensor's elements lie in its storage.

    Tangents mirror storages, not tensors. So a view needs no rule, and an in-place write through any view
    reaches every other.
    """

    storage: int
    capacity: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        storage = tensor.untyped_storage()
        capacity = storage.nbytes() // tensor.element_size()
        return cls(storage.data_ptr(), capacity, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def within(self, mirror: Tensor) -> Tensor:
        """This tensor's part of a contiguous (capacity, width) mirror of its storage."""
        width = mirror.shape[1]
        return mirror.as_strided((*self.shape, width), (*(s * width for s in self.strides), 1), self.offset * width)


@dataclass
class Operand:
    value: Tensor
    place: Place | None
    """None unless the operand depends on the labels."""


@dataclass
class Entry:
    """One operation with one output. Tensors among its arguments are `Operand`s."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rule: TangentRule
    output: Place
    in_place: bool
    site: Site
    edge: tuple[GradientEdge, Place] | None = None
    """If it has curvature: where autograd delivers its adjoint, and the tensor that this is the adjoint of."""
    adjoint: Tensor | None = None
    """Shape (queries, *output), for a curved entry and the queries that were last differentiated."""

    @property
    def is_curved(self) -> bool:
        return self.edge is not None

    @property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Operand)]

    @property
    def inputs(self) -> list[Place]:
        return [operand.place for operand in self.operands if operand.place]


class Tape:
    """The operations of one run that the predictions depend on, and the graph that gives their adjoints."""

    def __init__(self, g: LabelFunction, y: Tensor, *, block_scores: bool) -> None:
        self._labels = labels = y.detach().clone().requires_grad_()
        recorder = _Recorder(labels)
        with recorder.locator.watching(), _WholeLayers(recorder, block_scores, labels), recorder:
            self._predictions = evaluate_with_graph(g, labels, may_be_flat=block_scores)
        recorder.note_edges()
        self.labels, self.entries = Place.of(labels), _needed_for(Place.of(self._predictions), recorder.entries)
        self.gradients = labels.new_zeros(len(self._predictions), len(labels))
        """Shape (queries, n). A row is filled when its query is differentiated."""
        self.roundoff = recorder.roundoff
        """The roundoff of the coarsest format that a label-dependent tensor had."""

    def differentiate(self, queries: list[int]) -> None:
        """Give the curved entries their adjoints for these queries, by one ordinary backward pass for each."""
        curved = [(entry, *entry.edge) for entry in self.entries if entry.edge]
        for entry in self.entries:
            entry.adjoint = None
        targets = [get_gradient_edge(self._labels), *(edge for _, edge, _ in curved)]
        for row, query in enumerate(queries):
            prediction = self._predictions[query]
            gradient, *adjoints = torch.autograd.grad(prediction, targets, retain_graph=True, allow_unused=True)
            if gradient is None:
                raise detached()
            self.gradients[query] = gradient
            for (entry, _, owner), adjoint in zip(curved, adjoints, strict=True):
                if adjoint is None:
                    continue
                if owner != entry.output:
                    mirror = adjoint.new_empty(owner.capacity, 1)
                    owner.within(mirror).copy_(adjoint[..., None])
                    adjoint = entry.output.within(mirror)[..., 0]
                if entry.adjoint is None:
                    entry.adjoint = self.gradients.new_zeros(len(queries), *entry.output.shape)
                entry.adjoint[row] = adjoint


class Locator:
    """Follows which modules are running, without being told of any in advance."""

    def __init__(self) -> None:
        self._paths: dict[torch.nn.Module, str] = {}
        self._running: list[torch.nn.Module] = []
        self._thread = threading.get_ident()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave):
            yield

    def site(self, kind: str) -> Site:
        """The layer is the path up to the first block index, or else the path's first part."""
        if not self._running:
            return Site(OUTSIDE, kind)
        module = self._running[-1]
        path = self._paths[module]
        block = re.match(r"(.*?\.)?\d+(?=\.|$)", path)
        layer = block[0] if block else path.partition(".")[0] or type(module).__name__
        # Some packages spell a normalization out in elementwise operations.
        return Site(layer, "normalization" if "Norm" in type(module).__name__ else kind)

    def _enter(self, module: torch.nn.Module, _: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if module not in self._paths:
            prefix = type(module).__name__ if self._paths else ""
            self._paths = {child: path for path, child in module.named_modules(prefix=prefix)} | self._paths
        self._running.append(module)

    def _leave(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self._running.pop()


class _Recorder(TorchDispatchMode):
    """Sees every kernel below autograd, after the Python has run, so data-dependent branches are no obstacle."""

    def __init__(self, labels: Tensor) -> None:
        super().__init__()
        self.locator = Locator()
        self.entries: list[Entry] = []
        self.roundoff = torch.finfo(labels.dtype).eps
        # Holding the storages keeps their addresses, which name them, from being reused.
        self._dependent = {_address(labels): labels.untyped_storage()}
        self._readers: dict[int, list[Operand]] = defaultdict(list)
        self._awaiting_edge: list[tuple[Entry, Tensor]] = []
        self._inside_layer = False

    def depends_on_labels(self, value: Any) -> bool:
        """By autograd's account, so that `detach` and `no_grad` mean here what they mean there."""
        is_tracked = isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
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
            several = not isinstance(result, Tensor)
            for index, output in enumerate(tree_leaves(result)):
                self._add(_selecting(function, index) if several else function, *operands, rule, output, in_place)
        return result

    def as_one_entry(self, function: Callable[..., Tensor], rule: TangentRule, *args: Any) -> Tensor:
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
        def remember(tensor: Tensor) -> Operand:
            operand = Operand(tensor.detach(), Place.of(tensor) if self.depends_on_labels(tensor) else None)
            self._readers[_address(tensor)].append(operand)
            return operand

        self.note_edges()
        return tree_map_only(Tensor, remember, args), tree_map_only(Tensor, remember, kwargs)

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
        if not isinstance(output, Tensor) or not output.numel():
            return
        if output.is_complex() or output.dtype in (torch.float16, torch.bfloat16):
            raise UnsupportedError(f"the map computes in {output.dtype}")
        is_alias = not in_place and _address(output) in self._dependent
        if is_alias or not output.is_floating_point():
            return
        entry = Entry(function, args, kwargs, rule, Place.of(output), in_place, self.locator.site(rule.kind or ""))
        self.entries.append(entry)
        self._dependent[_address(output)] = output.untyped_storage()
        self.roundoff = max(self.roundoff, torch.finfo(output.dtype).eps)
        if rule.kind:
            self._awaiting_edge.append((entry, output))

    def note_edges(self) -> None:
        """Autograd attaches an output to its graph after we have seen it, and the next entry may detach it."""
        for entry, output in self._awaiting_edge:
            owner = output if output._base is None else output._base  # a write through a view is the base's
            if owner.grad_fn is not None:
                entry.edge = get_gradient_edge(owner), Place.of(owner)
        self._awaiting_edge.clear()


class _WholeLayers(EagerAttention):
    """Attention and normalization are one entry each, before torch breaks them into kernels."""

    def __init__(self, recorder: _Recorder, block_scores: bool, labels: Tensor) -> None:
        super().__init__(block_scores=block_scores, labels=labels)
        self._recorder = recorder

    def run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if func in (F.layer_norm, F.rms_norm):
            # Torch hands a mode everything after the shape by keyword.
            affine, eps = (kwargs.get("weight"), kwargs.get("bias")), kwargs.get("eps")
            if not any(map(self._recorder.depends_on_labels, affine)):
                options = *affine, torch.finfo(args[0].dtype).eps if eps is None else eps, func is F.layer_norm
                return self._recorder.as_one_entry(rules.normalize, NORMALIZATION, *args, *options)
        return func(*args, **kwargs)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        if self._recorder.depends_on_labels(mask):
            return super().attend(query, key, value, mask, scale)
        return self._recorder.as_one_entry(attend, ATTENTION, query, key, value, mask, scale)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _selecting(function: Callable[..., Any], index: int) -> Callable[..., Any]:
    return lambda *args, **kwargs: tree_leaves(function(*args, **kwargs))[index]


def _needed_for(predictions: Place, entries: list[Entry]) -> list[Entry]:
    needed, kept = {predictions.storage}, []
    for entry in reversed(entries):
        if entry.output.storage in needed:
            kept.append(entry)
            needed.update(place.storage for place in entry.inputs)
    return kept[::-1]
