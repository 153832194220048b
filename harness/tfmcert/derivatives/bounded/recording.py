"""Run a label map once, keeping no activations, and write down every torch call that the labels reach."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from tfmcert.derivatives.attention import EagerAttention, score_bytes
from tfmcert.derivatives.evaluation import LabelFunction, evaluate_with_graph
from tfmcert.derivatives.footprint import Footprint, attend_in_tiles, dropping_saved, native_attention


class NotReplayableError(Exception):
    """The map does something that a list of torch calls cannot repeat."""


@dataclass(eq=False)
class Buffer:
    """It stands for a tensor's storage, which views share."""

    last_write: int = -1
    """The last instruction that changes it in place."""


@dataclass(eq=False)
class Variable:
    """A tensor that was computed from the labels."""

    size: int
    buffer: Buffer
    shape: tuple[int, ...] = ()
    is_contiguous: bool = True
    is_tracked: bool = True
    """Whether autograd tracked it when it was made. A mask is not."""
    made: int = -1
    """The instruction that makes it, or -1 for the labels."""
    last_read: int = -1


@dataclass
class Instruction:
    function: Callable[..., Any]
    arguments: list[Any]
    """Flattened. A tensor among them is a constant."""
    structure: TreeSpec
    reads: dict[Variable, bool]
    """The variables that it reads, and whether autograd was tracking each."""
    with_grad: bool
    autocast: tuple[str, torch.dtype] | None
    results: dict[int, Variable] = field(default_factory=dict)
    """By position in the flattened result."""
    overwrites: Buffer | None = None
    footprint: Footprint = field(default_factory=Footprint)

    def run(self, values: dict[Variable, Tensor]) -> None:
        """Reads its variables from `values`, and adds its results."""
        leaves = [values[leaf] if isinstance(leaf, Variable) else leaf for leaf in self.arguments]
        args, kwargs = tree_unflatten(leaves, self.structure)
        with (
            nullcontext() if self.with_grad else torch.no_grad(),
            torch.autocast(*self.autocast) if self.autocast else nullcontext(),
        ):
            results = tree_leaves(self.function(*args, **kwargs))
        values.update({variable: results[position] for position, variable in self.results.items()})


@dataclass(frozen=True)
class Program:
    """A label map as a list of torch calls, any stretch of which can be run again."""

    instructions: list[Instruction]
    labels: Variable
    output: Variable
    predictions: Tensor
    """What the map itself returned."""
    constant_bytes: int
    """The size of the constants that the map computed on the way, which the program keeps alive."""

    @property
    def variables(self) -> list[Variable]:
        return [self.labels, *(variable for each in self.instructions for variable in each.results.values())]


def leading_to(output: Variable, instructions: list[Instruction]) -> list[Instruction]:
    """The instructions that `output` may depend on. Their variables learn when they are made, read and overwritten."""
    needed, kept = {output}, []
    for instruction in reversed(instructions):
        if instruction.overwrites or not needed.isdisjoint(instruction.results.values()):
            kept.append(instruction)
            needed.update(instruction.reads)
    kept.reverse()
    for index, instruction in enumerate(kept):
        for variable in instruction.results.values():
            variable.made = index
        for variable in instruction.reads:
            variable.last_read = index
        if instruction.overwrites:
            instruction.overwrites.last_write = index
    output.last_read = len(kept)
    return kept


IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")}
UNREPEATABLE = {"register_hook", "__set__"}


def record_program(g: LabelFunction, y: Tensor, *, block_scores: bool, tile_bytes: int) -> Program:
    """Attention with more than `tile_bytes` of scores is written down as several calls."""
    labels = y.detach().clone().requires_grad_()
    recorder = _Recorder(labels, block_scores, tile_bytes)
    start = recorder.variable_of(labels)
    with dropping_saved(recorder.note_saved), recorder:
        predictions = evaluate_with_graph(g, labels, may_be_flat=block_scores)
    if start is None or (output := recorder.variable_of(predictions)) is None:
        raise NotReplayableError("its predictions do not come from the labels by torch's functions")
    instructions = leading_to(output, recorder.instructions)
    return Program(instructions, start, output, predictions.detach(), recorder.constant_bytes)


class _Recorder(EagerAttention):
    """Branches on values are followed as they fall at these labels, which is all that a derivative needs."""

    def __init__(self, labels: Tensor, block_scores: bool, tile_bytes: int) -> None:
        super().__init__(block_scores=block_scores, labels=labels)
        self.instructions: list[Instruction] = []
        self.constant_bytes = 0
        self._tile_bytes, self._device = tile_bytes, labels.device.type
        self._footprint = Footprint()
        self._variables = WeakIdKeyDictionary()  # by tensor
        # These are all by storage.
        self._buffers = WeakIdKeyDictionary()
        self._wholes = WeakIdKeyDictionary()
        self._readers = WeakIdKeyDictionary()
        self._computed = WeakIdKeyDictionary()
        self._declare(labels)

    def note_saved(self, size: int) -> None:
        self._footprint.saved += size

    def attend(self, *inputs: Any) -> Tensor:
        return attend_in_tiles(self.run, self._tile_bytes, *inputs)

    def run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name, tensors = getattr(func, "__name__", ""), _tensors((args, kwargs))
        is_dependent = any(map(self.variable_of, tensors))
        if is_dependent and name in UNREPEATABLE:
            raise NotReplayableError("it sets a hook or an attribute on a tensor")
        target = _overwritten(name, tensors, kwargs)
        if target is not None and self.variable_of(target) is None:
            self._before_overwriting_constant(target, is_dependent)
        instruction = self._instruction(func, args, kwargs) if is_dependent else None
        self._footprint = instruction.footprint if instruction else Footprint()
        result = func(*args, **kwargs)
        given = [tensor.untyped_storage() for tensor in tensors]
        for position, output in enumerate(tree_leaves(result)):
            if not _is_dense(output) or any(output is tensor for tensor in tensors):
                continue
            storage = output.untyped_storage()
            is_fresh = not any(storage is other for other in given)
            if instruction and (is_fresh or storage in self._buffers):
                instruction.results[position] = self._declare(output)
                instruction.footprint.add_result(output)
            elif is_fresh:
                self._computed[storage] = True
        if instruction and (instruction.results or target is not None):
            instruction.overwrites = None if target is None else self._buffers[target.untyped_storage()]
            instruction.footprint.scores = score_bytes(*args[:2]) if func is native_attention else 0
            self.instructions.append(instruction)
        return result

    def variable_of(self, tensor: Tensor) -> Variable | None:
        """None for a constant."""
        node, storage = tensor.grad_fn, tensor.untyped_storage()
        if isinstance(node, BackwardCFunction) and self.lineage.follows(node):
            raise NotReplayableError(f"it has a backward pass of its own, {node.name()}")
        if tensor not in self._variables and storage in self._wholes:
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            self._insert(tensor, torch.as_strided, self._wholes[storage], *layout)
        if tensor not in self._variables and (storage in self._buffers or self.lineage.follows(node)):
            raise NotReplayableError("part of it runs outside torch's Python functions, as TorchScript does")
        return self._variables.get(tensor)

    def _before_overwriting_constant(self, target: Tensor, is_dependent: bool) -> None:
        """Earlier calls keep the values that they read. If the labels get in, every view of it becomes a variable."""
        storage = target.untyped_storage()
        for arguments, position in self._readers.pop(storage, ()):
            arguments[position] = arguments[position].clone()
            self.constant_bytes += arguments[position].nbytes
        if is_dependent:
            whole = target.detach().as_strided((storage.nbytes() // target.element_size(),), (1,), 0)
            self._wholes[storage] = self._insert(whole, torch.clone, whole.clone())
            self.constant_bytes += whole.nbytes

    def _insert(self, result: Tensor, func: Callable[..., Any], *args: Any) -> Variable:
        """Adds a call that the map did not make."""
        leaves, structure = tree_flatten((args, {}))
        reads = {leaf: result.requires_grad for leaf in leaves if isinstance(leaf, Variable)}
        variable = self._declare(result)
        self.instructions.append(Instruction(func, leaves, structure, reads, True, None, {0: variable}))
        return variable

    def _instruction(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Instruction:
        leaves, structure = tree_flatten((args, kwargs))
        reads = {}
        for position, leaf in enumerate(leaves):
            if _is_dense(leaf) and (variable := self.variable_of(leaf)):
                leaves[position], reads[variable] = variable, leaf.requires_grad
            elif _is_dense(leaf):
                leaves[position], storage = leaf.detach(), leaf.untyped_storage()
                self._readers.setdefault(storage, []).append((leaves, position))
                self.constant_bytes += storage.nbytes() if self._computed.pop(storage, False) else 0
        is_lowered = torch.is_autocast_enabled(self._device)
        autocast = (self._device, torch.get_autocast_dtype(self._device)) if is_lowered else None
        return Instruction(func, leaves, structure, reads, torch.is_grad_enabled(), autocast)

    def _declare(self, tensor: Tensor) -> Variable:
        buffer = self._buffers.setdefault(tensor.untyped_storage(), Buffer())
        variable = Variable(tensor.nbytes, buffer, tensor.shape, tensor.is_contiguous(), tensor.requires_grad)
        self._variables[tensor] = variable
        return variable


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _tensors(tree: Any) -> list[Tensor]:
    return list(filter(_is_dense, tree_leaves(tree)))


def _overwritten(name: str, tensors: list[Tensor], kwargs: dict[str, Any]) -> Tensor | None:
    """By torch's conventions. A write that follows none of them shows when the program's predictions are checked."""
    name = name.partition(".")[0]  # An operator of `torch.ops` has its overload after a dot.
    if _is_dense(kwargs.get("out")):
        return kwargs["out"]
    is_named_so = name in IN_PLACE_OPERATORS or name == "__setitem__" or (name.endswith("_") and name[-2:] != "__")
    return tensors[0] if tensors and (is_named_so or kwargs.get("inplace")) else None
