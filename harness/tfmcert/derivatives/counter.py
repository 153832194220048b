"""Counts the floating-point operations and the live tensor bytes of whatever torch runs, module by module.

Both follow from the shapes of the operators' arguments, so they do not depend on the machine's load or its threads.
What a kernel allocates for its own use is not seen, and neither is any work in NumPy, Python or another process.
"""

import gc
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from math import inf, prod
from multiprocessing.pool import ThreadPool
from typing import Any
from unittest import mock

import psutil
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
FREE_MEMORY = 16 * 2**30
"""What an estimator is told is free, since it may size its batches by that."""
PATIENCE = 10
"""Seconds after which a pool's task that runs no operator is taken to be waiting for another task."""
STAND_IN = 0.5
"""A dry count's constant. Zero would have no norm, and would leave a marker that it is added to unchanged."""


@dataclass
class Count:
    """Each counter is keyed by a module's path. Outside all modules the path is empty."""

    flops: Counter[str] = field(default_factory=Counter)
    """By the innermost module at work. A multiplication and an addition are two operations."""
    peak: Counter[str] = field(default_factory=Counter)
    """The bytes that were alive at the peak, by the module that made them. Older tensors are left out."""
    weights: Counter[str] = field(default_factory=Counter)
    """The bytes of the parameters and buffers of the networks that ran."""
    effort: float = 0
    """A rough guess at the seconds that counting took on one core. Unlike a time, it repeats."""


def count(work: Callable[[], object], *, dry: bool = False, max_effort: float = inf) -> Count:
    """Call `work` and count it. It changes settings of the whole process meanwhile, so nothing may run beside it.

    A `dry` count takes attention, and each product with a weight, to be a constant. That saves most of a large
    network's time and spoils its outputs. The count is the same unless the network picks its path by its activations.
    Past `max_effort`, each operator raises a `TimeoutError`.

    >>> counted = count(lambda: torch.ones(3, 4) @ torch.ones(4, 5))
    >>> counted.flops.total(), counted.peak.total()
    (120, 188)
    """
    meter = _Meter(dry, max_effort)
    memory = psutil.virtual_memory()._replace(total=FREE_MEMORY, available=FREE_MEMORY, free=FREE_MEMORY, used=0)
    with ExitStack() as stack:
        # The collector would free a cycle's tensors at no fixed point, so the meter calls it.
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        # The fused transformer layer is one operator. Its plain path does the same arithmetic, in sight.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(mock.patch.object(psutil, "virtual_memory", return_value=memory))
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(meter.enter))
        stack.enter_context(nn.modules.module.register_module_forward_hook(meter.leave, always_call=True))
        stack.enter_context(meter.following_threads())
        # A thread that outlives the count stays in the mode.
        stack.callback(vars(meter).update, dry=False, max_effort=inf)
        with meter:
            work()
    meter.made.clear()
    meter.count.flops = sum((ledger.flops for ledger in meter.ledgers), Counter())
    meter.count.peak = sum((ledger.peak for ledger in meter.ledgers), Counter())
    return meter.count


Formula = Callable[[tuple[Any, ...], Any], int]
"""From an operator's arguments and its output to its floating-point operations."""


def _attention(args: tuple[Any, ...], out: Any) -> int:
    """Each score takes 2 d for q·k, 1 for the softmax and 2 d_v for the values. A mask saves nothing."""
    query, key, value = args[:3]
    return prod(query.shape[:-1]) * key.shape[-2] * (2 * query.shape[-1] + 1 + 2 * value.shape[-1])


def _linear_algebra(args: tuple[Any, ...], out: Any) -> int:
    """The order of a factorization or a solve, m n min(m, n) + m n k, without each method's constant."""
    matrices = _tensors(args)
    return max(min(matrix.shape[-2:], default=1) for matrix in matrices) * sum(map(Tensor.numel, matrices))


def _elementwise(args: tuple[Any, ...], out: Any) -> int:
    """One for each element, whether it is mapped, compared, normalized or summed."""
    tensors = _tensors((args, out))
    return max(map(Tensor.numel, tensors)) if any(map(Tensor.is_floating_point, tensors)) else 0


def _free_of_charge(args: tuple[Any, ...], out: Any) -> int:
    return 0


FORMULAS: dict[str, Formula] = {
    r"_scaled_dot_product_.*backward": lambda args, out: 5 * _attention(args[1:], out) // 2,
    r"_scaled_dot_product_": _attention,
    r"(mm|bmm|mv|dot|vdot|_int_mm)$": lambda args, out: 2 * out.numel() * args[0].shape[-1],
    r"(addmm|addmv|baddbmm|_addmm_activation)_?$": lambda args, out: out.numel() * (2 * args[1].shape[-1] + 1),
    r"_cdist_forward|_euclidean_dist": lambda args, out: 2 * out.numel() * args[0].shape[-1],
    r"mkldnn_rnn_layer$": lambda args, out: 2 * prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel()),
    r"_?linalg_(?!vector_norm|cross|check)|cholesky|triangular_solve": _linear_algebra,
    # These only make or move values.
    r".*(copy|clone|_like|new_|fill|zero|index|gather|select|_pad|_view|_scalar|repeat|embedding)": _free_of_charge,
    r"(cat|stack|empty.*|full|ones|arange|roll|flip|set_|resize_|normal_|uniform_|randn?)$": _free_of_charge,
}
"""By the start of an operator's name."""


@cache
def _formula(op: Any) -> Formula | None:
    """None for an operator that is made of others, as `linear` is. Under inference mode those arrive whole."""
    if torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(COMPOSITE):
        return None
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return _free_of_charge
    if own := next((formula for start, formula in FORMULAS.items() if re.match(start, op._opname)), None):
        return own
    if torchs := flop_registry.get(op.overloadpacket):
        return lambda args, out: torchs(*args, out_val=out)
    return _elementwise


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in _tensors(item)] if isinstance(value, list | tuple) else []


def _storages(value: Any) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in _tensors(value) if torch._C._has_storage(tensor)]


@dataclass
class _Ledger:
    """What one thread has done. Its peak is its own, so that no count depends on how threads interleave."""

    modules: list[str] = field(default_factory=lambda: [""])
    flops: Counter[str] = field(default_factory=Counter)
    alive: Counter[str] = field(default_factory=Counter)
    peak: Counter[str] = field(default_factory=Counter)
    headroom: int = 0

    def allocate(self, module: str, size: int) -> None:
        self.alive[module] += size
        self.headroom -= size
        if self.headroom < 0:
            self.headroom, self.peak = 0, self.alive.copy()


class _Meter(TorchDispatchMode):
    def __init__(self, dry: bool, max_effort: float) -> None:
        super().__init__()
        self.dry, self.max_effort, self.count, self.ledgers = dry, max_effort, Count(), list[_Ledger]()
        self.made: dict[int, tuple[_Ledger, str, int, weakref.ref[Any]]] = {}
        """Each storage that is still alive: who made it, and its bytes."""
        self._paths = weakref.WeakKeyDictionary[nn.Module, str]()
        self._weights = weakref.WeakSet[torch.UntypedStorage]()
        self._thread = threading.local()

    @property
    def _ledger(self) -> _Ledger:
        if not hasattr(self._thread, "ledger"):
            self._thread.ledger = _Ledger()
            self.ledgers.append(self._thread.ledger)
        return self._thread.ledger

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (formula := _formula(op)) is None:
            return self.during(op._op_dk, COMPOSITE, *args, **kwargs)
        # A lazy copy shares its memory too. An array from NumPy arrives as a view that is said to be fresh.
        if (op.is_view and op is not aten.lift_fresh.default) or op is aten._lazy_clone.default:
            return op(*args, **kwargs)
        if self.count.effort > self.max_effort:
            raise TimeoutError("the work is past the effort allowed for counting it")
        given = [] if op.is_view else _storages((args, tuple(kwargs.values())))
        stand_in = self._stand_in(op, args, given) if self.dry else None
        out = op(*args, **kwargs) if stand_in is None else stand_in
        ledger, flops = self._ledger, formula(args, out)
        ledger.flops[module := ledger.modules[-1]] += flops
        self.count.effort += 3e-5 + (flops / 5e10 if stand_in is None else 0)
        for storage in _storages(out):
            key, size = id(storage), storage.nbytes()
            # An operator in place gives back a storage that it was given, though perhaps resized.
            if self.made[key][2] != size if key in self.made else storage not in given:
                self._free(key)
                self.made[key] = ledger, module, size, weakref.ref(storage, partial(self._free, key))
                ledger.allocate(module, size)
                self.count.effort += size / 3e9
        return out

    def _free(self, key: int, _: object = None) -> None:
        if entry := self.made.pop(key, None):
            ledger, module, size, _ = entry
            ledger.allocate(module, -size)

    def _stand_in(self, op: Any, args: tuple[Any, ...], given: list[torch.UntypedStorage]) -> Any:
        """A constant in the layout of the operator's output, if a dry count skips it. Training is never skipped."""
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors(args)):
            return None
        if op in (aten.mm.default, aten.addmm.default, aten.bmm.default) and any(s in self._weights for s in given):
            left, right = args[-2:]
            return left.new_full((*left.shape[:-1], right.shape[-1]), STAND_IN)
        if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
            batch, heads, rows, _ = (query := args[0]).shape
            log_sums = query.new_zeros(batch, rows, heads, dtype=torch.promote_types(query.dtype, torch.float32))
            return torch.full_like(query, STAND_IN), log_sums.transpose(1, 2)
        return None

    def enter(self, module: nn.Module, args: Any) -> None:
        """A network's paths start from its class. Repeated layers share one path, with * for their number."""
        modules = self._ledger.modules
        if module not in self._paths:
            for path, part in module.named_modules(prefix=f"{modules[-1]}.{type(module).__name__}".lstrip(".")):
                path = self._paths.setdefault(part, re.sub(r"\.\d+\b", ".*", path))
                own = [tensor for tensor in (*part.parameters(False), *part.buffers(False)) if not is_lazy(tensor)]
                for storage in (storage for storage in _storages(own) if storage not in self._weights):
                    self._weights.add(storage)
                    self.count.weights[path] += storage.nbytes()
        modules.append(self._paths[module])

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        modules = self._ledger.modules
        if len(modules) > 1:
            modules.pop()
        if len(modules) == 1:
            gc.collect(1)

    def during(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call it in this mode. `with self` would also set flags that all threads share."""
        _push_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            _pop_mode()

    @contextmanager
    def following_threads(self) -> Iterator[None]:
        """A mode belongs to one thread, so it is carried into others. A pool's tasks take turns."""
        start, submit, make_pool = threading.Thread.start, ThreadPoolExecutor.submit, ThreadPool.__init__

        def started(thread: Any) -> None:
            if not getattr(self._thread, "is_submitting", False):
                thread.run = partial(self.during, thread.run)
            start(thread)

        def submitted(pool: ThreadPoolExecutor, task: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
            def in_turn(ledger: _Ledger = self._ledger) -> Any:
                self._thread.ledger = ledger
                return self.during(task, *args, **kwargs)

            with mock.patch.object(self._thread, "is_submitting", True, create=True):
                future, seen = submit(pool, in_turn), -1.0
            while seen < (seen := self.count.effort) and not wait([future], PATIENCE).done:
                pass
            return future

        with (
            mock.patch.object(threading.Thread, "start", started),
            mock.patch.object(ThreadPoolExecutor, "submit", submitted),
            mock.patch.object(ThreadPool, "__init__", lambda pool, processes=1, *a, **k: make_pool(pool, 1, *a, **k)),
        ):
            yield
