"""Calling git, pip and build backends. Arguments go as a list, so no text is ever read by a shell."""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil

from tfmcert.errors import UnavailableError

# Git sets the first kind for its hooks, and they would aim our commands at the user's repository. The others would
# aim pip or Python outside the side's environment.
REDIRECTIONS = re.compile(
    r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY|PREFIX)|PIP_(TARGET|PREFIX|ROOT|USER|PYTHON)|PYTHONPATH"
)
GRACE_SECONDS = 5
INTERRUPTED = (-signal.SIGINT, 128 + signal.SIGINT)


class ProgramError(UnavailableError):
    """A program ended in failure. The message is the line of its output that says most."""


def variables(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not REDIRECTIONS.fullmatch(name)}
    # Without these two, `git status` would rewrite the user's index, and an import would litter their folders.
    return kept | {"GIT_OPTIONAL_LOCKS": "0", "PYTHONDONTWRITEBYTECODE": "1"} | dict(extra or {})


def call(
    command: Sequence[str | Path], cwd: str | Path | None = None, extra_environ: Mapping[str, str] | None = None
) -> str:
    """What the program prints."""
    try:
        done = subprocess.run(
            command, cwd=cwd, env=variables(extra_environ), stdin=subprocess.DEVNULL, capture_output=True
        )
    except FileNotFoundError as error:
        raise UnavailableError(f"{error.filename} was not found, and is needed here") from error
    if done.returncode in INTERRUPTED:
        raise KeyboardInterrupt
    if done.returncode:
        output = (done.stdout + done.stderr).decode(errors="replace")
        raise ProgramError(_telling_line(output) or f"{Path(command[0]).name} ended with code {done.returncode}")
    return os.fsdecode(done.stdout)


def follow(command: Sequence[str | Path], cwd: Path, say: Callable[[str], None], timeout: float | None) -> None:
    """Run a program, and pass on each line that it prints. Neither it nor its children outlive this call."""
    output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    process = psutil.Popen(command, cwd=cwd, env=variables(), stdin=subprocess.DEVNULL, **output)

    def pass_on() -> None:
        with process.stdout as lines:
            for line in lines:
                say(line.rstrip())

    relay = Thread(target=pass_on, daemon=True)
    relay.start()
    try:
        code = process.wait(timeout)
    except psutil.TimeoutExpired:
        _stop(process)
        raise ProgramError(f"it took over {timeout:g} seconds") from None
    except BaseException:
        _stop(process)
        raise
    finally:
        relay.join(GRACE_SECONDS)
    if code in INTERRUPTED:
        raise KeyboardInterrupt
    if code:
        raise ProgramError(f"its process ended with code {int(code)}")


def _stop(process: psutil.Popen) -> None:
    """It is asked first, so that it can save what it has finished."""
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        psutil.wait_procs([process], GRACE_SECONDS)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def _telling_line(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"[\w.]*(error|exception|fatal):", line, re.IGNORECASE)]
    # For a conflict, pip's last error is only a link to its manual.
    errors = [line for line in errors if "ResolutionImpossible" not in line]
    return re.sub(r"^(ERROR|error|fatal): ", "", (errors or lines or [""])[-1])[:300]
