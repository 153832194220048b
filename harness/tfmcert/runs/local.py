"""Units on this machine: one after another, or side by side where that is faster and memory allows."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import RawArray
from typing import Any

import loky
import numpy as np
import torch

from tfmcert.derivatives.memory import budget
from tfmcert.errors import UnavailableError
from tfmcert.measure.measurements.contracts import CONTRACTS
from tfmcert.measure.measurements.cost import COST
from tfmcert.measure.pipeline import Bench, Request
from tfmcert.measure.setting import Setting
from tfmcert.models import registry
from tfmcert.progress import between
from tfmcert.runs.units import Attempt, Unit, attempt, failure
from tfmcert.workers import Lost, Worker

SMALL_ROWS = 64
"""On a context this small, a network's operations are too short to share among threads."""
WORKER_BYTES, WEIGHT_COPIES = 2 * 2**30, 8
"""A worker is allowed this much beside so many copies of the weights. The contracts start workers of their own."""
POLL_SECONDS = 0.5


def on_this_machine(units: list[Unit], request: Request) -> Iterator[tuple[Unit, Attempt]]:
    workers = _workers_for(units, request)
    return _side_by_side(units, request, workers) if workers > 1 else in_process(units, request)


def in_process(units: list[Unit], request: Request) -> Iterator[tuple[Unit, Attempt]]:
    bench, shares = Bench(), _shares(units)
    for unit, share, end in zip(units, shares, np.cumsum(shares), strict=True):
        yield unit, attempt(unit, bench, replace(request, progress=between(request.progress, end - share, end)))


def _shares(units: Sequence[Unit]) -> list[float]:
    """Roughly, each one's part of the whole time."""
    efforts = [15 if CONTRACTS.name in unit.setting.wanted else 1 for unit in units]
    return [effort / sum(efforts) for effort in efforts]


def _workers_for(units: list[Unit], request: Request) -> int:
    """Several for the likes of the recipe: contracts and small contexts of one built-in model, none of them timed."""

    def is_small(setting: Setting) -> bool:
        has_small_context = setting.rows <= SMALL_ROWS or setting.wanted == {CONTRACTS.name}
        return has_small_context and setting.device == "cpu" and COST.name not in setting.wanted

    settings, most = [unit.setting for unit in units], min(len(units), loky.cpu_count())
    can_fork = sys.platform == "linux" and not torch.cuda.is_initialized()
    if most == 1 or not can_fork or not any(CONTRACTS.name in setting.wanted for setting in settings):
        return 1
    if not all(setting.model == settings[0].model in registry.BUILT_IN and is_small(setting) for setting in settings):
        return 1
    with suppress(Exception):  # The unit itself will say why it cannot be loaded.
        bench = Bench()
        bench.inputs(settings[0], units[0].context)  # The workers inherit the imports, and the listing of the code.
        model = bench.subject(settings[0]).model
        weights = model.weight_bytes if model else 0
        return min(most, budget(request.memory, torch.device("cpu")) // (WORKER_BYTES + WEIGHT_COPIES * weights))
    return 1


def _side_by_side(units: list[Unit], request: Request, count: int) -> Iterator[tuple[Unit, Attempt]]:
    fractions, shares = RawArray("d", len(units)), _shares(units)
    each = Request(budget(request.memory, torch.device("cpu")) // count)
    # The contracts take longest, so they start first and divide the cores among them, and the others fill the gaps.
    waiting = sorted(range(len(units)), key=shares.__getitem__, reverse=True)
    cores = -(-loky.cpu_count() // min(count, shares.count(max(shares))))
    running = dict[Future[Attempt], tuple[int, Worker]]()
    with ThreadPoolExecutor(count) as callers, ExitStack() as stack:
        threads = max(1, torch.get_num_threads() // count)
        idle = [Worker((units, Bench(), each, fractions, cores), threads) for _ in range(count)]
        for worker in idle:
            stack.callback(worker.stop)
        while waiting or running:
            while waiting and idle:
                index, worker = waiting.pop(0), idle.pop()
                running[callers.submit(worker.call, _attempt, index, timeout=threading.TIMEOUT_MAX)] = index, worker
            for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                index, worker = running.pop(future)
                idle.append(worker)
                unit, fractions[index] = units[index], 1.0
                try:
                    done = future.result()
                except Lost as lost:
                    done = failure(unit.setting, unit.index, UnavailableError(str(lost)))
                yield unit, done
            request.progress(float(np.dot(shares, fractions)))


def _attempt(state: tuple[list[Unit], Bench, Request, Any, int], index: int) -> Attempt:
    units, bench, request, fractions, cores = state
    os.environ["LOKY_MAX_CPU_COUNT"] = str(cores)
    return attempt(units[index], bench, replace(request, progress=partial(fractions.__setitem__, index)))
