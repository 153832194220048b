"""Running git, pip, build backends and a side's Python. No text is read by a shell, and no program outlives us."""

import atexit
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory
from threading import Thread
from typing import IO, Any

import psutil

from tfmcert import startup
from tfmcert.compare import watchdog
from tfmcert.errors import UnavailableError

Say = Callable[[str], None]
# Git sets the first kind for its hooks, and they would aim our commands at the user's repository. The others would
# aim pip or Python outside the side's environment.
REDIRECTIONS = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY|PREFIX)|PIP_(TARGET|PREFIX|ROOT|USER|PYTHON)|PYTHONPATH"
)
# Without the first two, git would rewrite the user's index, and an import would litter their folders.
SETTINGS = {"GIT_OPTIONAL_LOCKS": "0", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONIOENCODING": "utf-8"}
RELAY_SECONDS = 5


class ProgramError(UnavailableError):
    """A program ended in failure. The message is the line of its output that says most."""


@cache
def _watchdog() -> Popen[bytes]:
    """It has a session of its own, so that a signal to our whole process group spares it."""
    command = [sys.executable, "-P", "-m", watchdog.__name__]
    process = Popen(command, bufsize=0, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
    atexit.register(process.communicate)
    atexit.register(process.kill)  # After an orderly end it has nothing to do.
    return process


@contextmanager
def _running(command: Sequence[str | Path], variables: Mapping[str, str], **options: Any) -> Iterator[psutil.Popen]:
    inherited = {name: value for name, value in os.environ.items() if not REDIRECTIONS.fullmatch(name)}
    watched = _watchdog().stdin
    assert watched
    try:
        process = psutil.Popen(command, env={**inherited, **SETTINGS, **variables}, stdout=PIPE, stderr=PIPE, **options)
    except FileNotFoundError as error:
        raise UnavailableError(f"{error.filename} was not found, and is needed here") from error
    try:
        watched.write(f"{process.pid}\n".encode())
        yield process
    finally:
        watchdog.kill_family(process)
        process.wait()


def call(
    command: Sequence[str | Path], cwd: str | Path | None = None, extra_environ: Mapping[str, str] | None = None
) -> str:
    """What the program prints."""
    with _running(command, extra_environ or {}, cwd=cwd, stdin=DEVNULL) as process:
        printed, complaints = process.communicate()
    if process.returncode in (-signal.SIGINT, 128 + signal.SIGINT):
        raise KeyboardInterrupt
    if process.returncode:
        cause = _telling_line((printed + complaints).decode(errors="replace"))
        raise ProgramError(cause or f"{Path(command[0]).name} ended with code {process.returncode}")
    return os.fsdecode(printed)


@dataclass(frozen=True)
class Interpreter:
    """The Python of one side, and the working folder in which it runs."""

    python: Path
    folder: Path

    @contextmanager
    def started(self, module: str, *arguments: str | Path, say: Say) -> Iterator[psutil.Popen]:
        """Runs the module's `main`. Its standard input and output are pipes, and `say` hears its standard error.

        On leaving, it is killed with all that it started, and its temporary files are removed.
        """
        command = [self.python, "-P", "-u", "-m", startup.__name__, module, *arguments]
        with (
            TemporaryDirectory(prefix="tfmcert-", ignore_cleanup_errors=True) as scratch,
            ExitStack() as afterwards,
            _running(command, {"TMPDIR": scratch}, cwd=self.folder, stdin=PIPE, start_new_session=True) as process,
        ):
            relay = Thread(target=_relay, args=(process.stderr, say), daemon=True)
            relay.start()
            afterwards.callback(relay.join, RELAY_SECONDS)
            yield process

    def run(self, module: str, *arguments: str | Path, say: Say, timeout: float | None) -> None:
        with self.started(module, *arguments, say=say) as process:
            process.stdin.close()
            try:
                code = process.wait(timeout)
            except psutil.TimeoutExpired:
                raise ProgramError(f"it took over {timeout:g} seconds") from None
        if code:
            raise ProgramError(f"its process ended with code {int(code)}")


def _relay(stream: IO[bytes], say: Say) -> None:
    with stream:
        for line in stream:
            say(line.decode(errors="replace").rstrip())


def _telling_line(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"[\w.]*(error|exception|fatal):", line, re.IGNORECASE)]
    # For a conflict, pip's last error is only a link to its manual.
    errors = [line for line in errors if "ResolutionImpossible" not in line]
    return re.sub(r"^(ERROR|error|fatal): ", "", (errors or lines or [""])[-1])[:300]
