"""Units on a Dask cluster. Each worker is given one at a time, so that a death is laid to the right unit."""

import logging
import shutil
import signal
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache
from multiprocessing import resource_tracker
from pathlib import Path
from threading import Lock
from typing import IO, Any

import dask
import torch
from distributed import Client, KilledWorker, LocalCluster, wait

from tfmcert.derivatives.memory import budget
from tfmcert.errors import InputError, UnavailableError, summary
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.measurements.contracts import CONTRACTS
from tfmcert.measure.pipeline import Bench, Request
from tfmcert.measure.setting import Setting
from tfmcert.runs.units import Attempt, Unit, attempt, failure

PIECE = 64 * 2**20
CONNECT_SECONDS, WORKER_SECONDS, POLL_SECONDS = 10, 300, 0.5
DEATHS = 2
"""A worker can die of something else once. A unit that loses this many has killed them."""

_ONE_AT_A_TIME = Lock()
"""A measurement sets torch's thread count and reads its warnings, which all of a worker's clients share."""


def paths_of(setting: Setting) -> dict[str, str]:
    """The setting's keys that name something on this machine's disk."""
    keys = {"weights", *(name for name, option in catalogue().options.items() if option.path)}
    keys |= {"data"} if CONTRACTS.name in setting.wanted else set()  # All else reads the context that is sent along.
    named = setting.model_dump(include=keys)
    return {key: path for key, path in named.items() if path and Path(path).is_absolute() and Path(path).exists()}


class Supplies:
    """The files that a grid names by path, sent to workers in pieces, since they may share no disk with us.

    Each file is kept open, so that a worker that joins later gets the same bytes as the first.
    """

    def __init__(self, settings: list[Setting], stack: ExitStack) -> None:
        self._run = f"tfmcert-{uuid.uuid4().hex}"
        self._paths = {setting.name: paths_of(setting) for setting in settings}
        self._files: dict[str, dict[str, IO[bytes]]] = {}
        for path in map(Path, dict.fromkeys(path for named in self._paths.values() for path in named.values())):
            inside = (file for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())
            self._files[str(path)] = {
                file.relative_to(path.parent).as_posix(): stack.enter_context(file.open("rb")) for file in inside
            }
        self._sent: dict[tuple[str, str], str] = {}

    def deliver(self, setting: Setting, client: Any, worker: str) -> Setting:
        """The setting with its paths as they are on that worker."""
        local = {key: self._send(path, client, worker) for key, path in self._paths[setting.name].items()}
        return setting.model_copy(update=local)

    def _send(self, path: str, client: Any, worker: str) -> str:
        if (worker, path) not in self._sent:
            home = f"{self._run}/{uuid.uuid4().hex}"
            for name, stream in self._files[path].items():
                stream.seek(0)
                piece = None
                while piece is None or len(piece) == PIECE:
                    piece = stream.read(PIECE)
                    folder = client.run(_append, f"{home}/{name}", piece, workers=[worker])[worker]
                    self._sent[worker, path] = f"{folder}/{home}/{Path(path).name}"
        return self._sent.get((worker, path), path)

    def forget(self, worker: str) -> None:
        self._sent = {key: path for key, path in self._sent.items() if key[0] != worker}

    def clear(self, client: Any) -> None:
        client.run(_remove, self._run, on_error="ignore")


def _append(name: str, piece: bytes, dask_worker: Any) -> str:
    path = Path(dask_worker.local_directory, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as stream:
        stream.write(piece)
    return str(dask_worker.local_directory)


def _remove(name: str, dask_worker: Any) -> None:
    shutil.rmtree(Path(dask_worker.local_directory, name), ignore_errors=True)


@lru_cache(maxsize=1)
def _bench(run: str) -> Bench:
    return Bench()


def _on_worker(unit: Unit, run: str, memory: int | None, threads: int | None) -> Attempt:
    with _ONE_AT_A_TIME:
        if threads:
            torch.set_num_threads(threads)
        return attempt(unit, _bench(run), Request(memory))


class Cluster:
    """An executor: `workers` local processes, or the cluster behind a `scheduler` address."""

    def __init__(self, workers: int | None, scheduler: str | None) -> None:
        self._workers, self._scheduler = workers, scheduler

    def __call__(self, units: list[Unit], request: Request) -> Iterator[tuple[Unit, Attempt]]:
        with ExitStack() as stack:
            client = self._local(stack) if self._workers else self._remote(stack)
            supplies = None if self._workers else Supplies([unit.setting for unit in units], stack)
            if supplies:
                stack.callback(_quietly, supplies.clear, client)
            for done, finished in enumerate(self._dispatch(client, supplies, units, request.memory), start=1):
                request.progress(done / len(units))
                yield finished

    def _dispatch(
        self, client: Any, supplies: Supplies | None, units: list[Unit], memory: int | None
    ) -> Iterator[tuple[Unit, Attempt]]:
        run, waiting, deaths = uuid.uuid4().hex, deque(units), Counter[int]()
        running: dict[str, tuple[Unit, Any]] = {}
        threads = self._workers and max(1, torch.get_num_threads() // self._workers)

        @cache
        def share(device: str) -> int | None:
            """Local workers divide the memory of the device that they run on."""
            with suppress(RuntimeError, AssertionError):  # The unit itself will say that there is no such device.
                return budget(memory, torch.device(device)) // self._workers if self._workers else memory
            return memory

        while waiting or running:
            for worker in (worker for worker in _workers(client, wait=not running) if worker not in running):
                if not waiting:
                    break
                unit = sent = waiting[0]
                try:
                    if supplies:
                        sent = replace(unit, setting=supplies.deliver(unit.setting, client, worker))
                except OSError:
                    if worker in _workers(client):
                        raise UnavailableError(f"could not send {unit.setting.weights} to {worker}") from None
                    continue
                arguments = sent, run, share(unit.setting.device), threads
                running[worker] = waiting.popleft(), client.submit(_on_worker, *arguments, workers=[worker], pure=False)
            with suppress(TimeoutError):
                wait([future for _, future in running.values()], POLL_SECONDS, "FIRST_COMPLETED")
            alive = _workers(client)
            for worker, (unit, future) in list(running.items()):
                if future.done() or worker not in alive:
                    del running[worker]
                    if found := _collect(unit, future, client, worker):
                        yield unit, found
                        continue
                    if supplies:
                        supplies.forget(worker)
                    deaths[id(unit)] += 1
                    if deaths[id(unit)] < DEATHS:
                        waiting.appendleft(unit)
                    else:
                        cause = f"its worker died {DEATHS} times, as when memory runs out or the model ends the process"
                        yield unit, failure(unit.setting, unit.index, UnavailableError(cause))

    def _local(self, stack: ExitStack) -> Any:
        stack.enter_context(dask.config.set({"distributed.scheduler.allowed-failures": 0}))
        with _deaf_children():
            cluster = LocalCluster(
                n_workers=self._workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                memory_limit=0,  # The engine keeps to its own budget.
                silence_logs=logging.CRITICAL,
            )
            stack.callback(_quietly, cluster.close)
            client = Client(cluster, set_as_default=True)
            stack.callback(_quietly, client.close)
        return client

    def _remote(self, stack: ExitStack) -> Any:
        try:
            return stack.enter_context(Client(self._scheduler, timeout=CONNECT_SECONDS))
        except ValueError as error:
            raise InputError(f"{self._scheduler!r} is not a scheduler address such as tcp://host:8786") from error
        except OSError as error:
            raise UnavailableError(f"no Dask cluster answers at {self._scheduler} ({summary(error)})") from error


def _workers(client: Any, *, wait: bool = False) -> list[str]:
    deadline = time.monotonic() + WORKER_SECONDS
    try:
        while not (workers := list(client.nthreads())) and wait:
            if time.monotonic() > deadline:
                raise UnavailableError(f"the Dask cluster has had no worker for {WORKER_SECONDS} s; a rerun resumes")
            time.sleep(POLL_SECONDS)
    except (OSError, RuntimeError) as error:
        raise UnavailableError(f"the Dask scheduler is gone ({summary(error)}); a rerun resumes") from error
    return workers


def _collect(unit: Unit, future: Any, client: Any, worker: str) -> Attempt | None:
    """None if the worker died, and its result with it."""
    found, seconds = None, 2
    # A result that is lost on its way waits for its dead worker to compute it again, and a large one takes a while.
    while not found and seconds <= WORKER_SECONDS and worker in _workers(client):
        try:
            found = future.result(timeout=seconds)
        except TimeoutError:
            seconds *= 2
        except KilledWorker:
            break
        except Exception as error:
            found = failure(unit.setting, unit.index, error)
    future.cancel()
    return found


def _quietly(close: Any, *arguments: Any) -> None:
    """Trouble in clearing up must not hide why the run ended."""
    with suppress(Exception):
        close(*arguments)


@contextmanager
def _deaf_children() -> Iterator[None]:
    """Ctrl-C goes to every process of the terminal. Threads and processes started here inherit a mask against it."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # Starting it would lift the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
