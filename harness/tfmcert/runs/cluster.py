"""Units on a Dask cluster. Contexts and checkpoint files travel over the wire; nothing assumes a shared disk."""

import logging
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from distributed import Client, LocalCluster, WorkerPlugin, as_completed, get_worker

from tfmcert.derivatives.memory import budget
from tfmcert.errors import InputError, UnavailableError, summary
from tfmcert.progress import Progress
from tfmcert.runs.results import Request
from tfmcert.runs.unit import Bench, Outcome, Unit, failure

CONNECT_SECONDS, WORKER_SECONDS = 10, 300

_ONE_AT_A_TIME = Lock()
"""A measurement sets torch's thread count and reads its warnings, which a worker's threads all share."""


class Supplies(WorkerPlugin):
    """Gives every worker, also one that joins or restarts later, the checkpoints that the grid names by path."""

    def __init__(self, checkpoints: dict[str, dict[str, bytes]], threads: int | None) -> None:
        self.name = f"tfmcert-{uuid.uuid4().hex}"
        self._checkpoints, self._threads = checkpoints, threads

    def setup(self, worker: Any) -> None:
        self._folder = Path(worker.local_directory) / self.name
        self._local: dict[str, str] = {}
        self._bench = Bench()
        for index, (original, files) in enumerate(self._checkpoints.items()):
            home = self._folder / str(index)
            for name, content in files.items():
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                (home / name).write_bytes(content)
            self._local[original] = str(home / Path(original).name)
        self._checkpoints = {}

    def teardown(self, worker: Any) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def attempt(self, unit: Unit, memory: int | None) -> Outcome:
        named = unit.setting.model_dump(include={"weights", "match_entropy"})
        paths = {key: self._local.get(weights, weights) for key, weights in named.items()}
        with _ONE_AT_A_TIME:
            if self._threads:
                torch.set_num_threads(self._threads)
            local = replace(unit, setting=unit.setting.model_copy(update=paths))
            return self._bench.attempt(local, Request(memory))


def _attempt(unit: Unit, supplies: str, memory: int | None) -> Outcome:
    plugin: Any = get_worker().plugins[supplies]
    outcome: Outcome = plugin.attempt(unit, memory)
    return outcome


class Cluster:
    """An executor: `workers` local processes, or the cluster behind a `scheduler` address."""

    def __init__(self, workers: int | None, scheduler: str | None) -> None:
        self._workers, self._scheduler = workers, scheduler

    def __call__(self, units: list[Unit], memory: int | None, progress: Progress) -> Iterator[tuple[Unit, Outcome]]:
        threads = None
        if self._workers:  # they share this machine
            threads = max(1, torch.get_num_threads() // self._workers)
            memory = budget(memory, torch.device("cpu")) // self._workers
        with ExitStack() as stack:
            client = self._connect(stack)
            supplies = Supplies(_checkpoint_files(units), threads)
            client.register_plugin(supplies)
            stack.callback(client.unregister_worker_plugin, supplies.name)
            # The scheduler runs the unit of a worker that dies again on another.
            futures = {client.submit(_attempt, unit, supplies.name, memory, pure=False): unit for unit in units}
            for done, future in enumerate(as_completed(list(futures)), start=1):
                unit = futures.pop(future)
                try:
                    outcome = future.result()
                except Exception as error:
                    outcome = failure(unit.setting, unit.index, error)
                future.release()
                progress(done / len(units))
                yield unit, outcome

    def _connect(self, stack: ExitStack) -> Any:
        if self._scheduler is None:
            cluster = LocalCluster(
                n_workers=self._workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                memory_limit=0,  # the engine keeps to its own budget
                silence_logs=logging.ERROR,
            )
            return stack.enter_context(Client(stack.enter_context(cluster)))
        try:
            client = stack.enter_context(Client(self._scheduler, timeout=CONNECT_SECONDS))
            client.wait_for_workers(1, timeout=WORKER_SECONDS)
        except ValueError as error:
            raise InputError(f"{self._scheduler!r} is not a scheduler address such as tcp://host:8786") from error
        except OSError as error:
            raise UnavailableError(
                f"no Dask cluster with a worker answers at {self._scheduler} ({summary(error)})"
            ) from error
        return client


def _checkpoint_files(units: list[Unit]) -> dict[str, dict[str, bytes]]:
    paths = {Path(weights) for unit in units for weights in unit.setting.all_weights}
    return {
        str(path): {
            file.relative_to(path.parent).as_posix(): file.read_bytes()
            for file in (path.rglob("*") if path.is_dir() else [path])
            if file.is_file()
        }
        for path in paths
        if path.is_absolute() and path.exists()
    }
