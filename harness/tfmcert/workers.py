"""A process in which an estimator can exit, abort, hang or change its folder without harm to its caller."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, TypeVar

import psutil
from threadpoolctl import threadpool_limits

from tfmcert.errors import InputError, summary

Value = TypeVar("Value")
_STARTING = threading.Lock()
"""A child that is forked while another starts would hold that one's pipes open, and hide its death."""
_state: Any = None


class Lost(Exception):
    """The worker ended before it answered. `code` is its exit code, minus a signal's number, or None for a timeout."""

    def __init__(self, code: int | None, seconds: float) -> None:
        self.code = code
        if code is None:
            super().__init__(f"it did not finish in {seconds:.0f} s")
        elif code < 0:
            super().__init__(f"its process was ended by {signal.Signals(-code).name}")
        else:
            super().__init__(f"its process exited with code {code}")


class Worker:
    """Calls `function(state, *arguments)` in a process of its own, which starts when it is needed, and after a loss.

    On Linux it is forked, so `state` need not be importable or picklable. It prints nothing, has a temporary folder of
    its own, and ends with all its children when its parent does.
    """

    def __init__(self, state: Any, threads: int = 1) -> None:
        self._state, self._threads = state, threads
        self._pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., Value], *arguments: Any, timeout: float) -> Value:
        pool = self._pool or self._start()
        try:
            return pool.submit(_with_state, function, *arguments).result(timeout)
        except (BrokenProcessPool, TimeoutError) as error:
            self.stop()
            raise Lost(None if isinstance(error, TimeoutError) else self._process.exitcode, timeout) from None

    def stop(self) -> None:
        if pool := self._pool:
            self._pool = None
            with suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
            pool.shutdown(cancel_futures=True)
            self._folder.cleanup()

    def _start(self) -> ProcessPoolExecutor:
        torch = sys.modules.get("torch")
        if sys.platform == "linux" and not (torch and torch.cuda.is_initialized()):
            context: Any = multiprocessing.get_context("fork")
        else:  # loky's processes do not run the caller's script again, and take lambdas and local classes.
            from loky.backend import get_context

            context = get_context("loky")
        self._folder = tempfile.TemporaryDirectory(prefix="tfmcert-", ignore_cleanup_errors=True)
        arguments = self._state, self._threads, self._folder.name, os.getpid()
        pool = ProcessPoolExecutor(1, context, _prepare, arguments)
        # OpenMP's threads do not survive a fork, and a child waits for them forever if its own thread has used them.
        with _STARTING, ThreadPoolExecutor(1) as new_thread, warnings.catch_warnings(action="ignore"):
            caller = multiprocessing.current_process()
            # A daemon, such as Dask's worker, may have no children because they could outlive it. These cannot.
            was_daemon, caller.daemon = caller.daemon, False
            try:
                pid = new_thread.submit(pool.submit, os.getpid).result().result()
            except (TypeError, AttributeError) as error:
                advice = "pass a function that makes one"
                raise InputError(f"the estimator cannot be sent to a process ({summary(error)}); {advice}") from error
            finally:
                caller.daemon = was_daemon
        self._process = next(child for child in multiprocessing.active_children() if child.pid == pid)
        self._pool = pool
        return pool


def _prepare(state: Any, threads: int, folder: str, parent: int) -> None:
    global _state, _STARTING
    _STARTING = threading.Lock()  # It was forked while the lock was held, and may start workers of its own.
    _state, tempfile.tempdir = state, folder
    # A fit makes many objects that outlive it briefly, and each full collection would walk all that was imported.
    gc.freeze()
    gc.set_threshold(20_000, 5, 5)
    faulthandler.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.stdout = sys.stderr = nowhere = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115, PTH123
    for stream in (1, 2):
        os.dup2(nowhere.fileno(), stream)
    _end_with(psutil.Process(parent))
    threadpool_limits(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def _end_with(parent: psutil.Process) -> None:
    """Leave a watchdog. Where it can be a process, it does not need the lock of an interpreter that hangs."""

    def wait_while(is_needed: Callable[[], bool]) -> None:
        with suppress(psutil.Error):
            while is_needed() and parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)

    if sys.platform == "win32":
        threading.Thread(target=lambda: os._exit(wait_while(lambda: True) or 1), daemon=True).start()
        return
    os.setpgid(0, 0)
    worker = os.getpid()
    if os.fork() == 0:
        try:
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            wait_while(lambda: os.getppid() == worker)
        finally:
            os.killpg(0, signal.SIGKILL)


def _with_state(function: Callable[..., Value], *arguments: Any) -> Value:
    return function(_state, *arguments)
