"""The process that measures one side, in that side's environment. Its argument is a folder that holds the job."""

import json
import os
import shutil
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from tfmcert.compare.jobs import JOB, RUN, WITNESS, Job, Witness, stamp
from tfmcert.errors import TfmcertError, summary
from tfmcert.grid.names import model_name
from tfmcert.grid.reading import read_grid
from tfmcert.grid.recipe import recipe_grid
from tfmcert.measure.options import STORED
from tfmcert.measure.setting import Setting
from tfmcert.runs import runner
from tfmcert.store.files import write_text

STOPPING = (signal.SIGINT, signal.SIGTERM)
VOUCHED = ("weights", "code")
"""A record may not know a bare estimator's weights, or a plain folder's version. The witness watches their files."""
SYSTEM = ("/proc/", "/sys/", "/dev/")


def settings_of(job: Job) -> list[Setting]:
    if job.settings is not None:
        return [Setting.model_validate(fields, context=STORED) for fields in job.settings]
    model = model_name(job.model)
    if job.grid:
        return read_grid(job.grid, changes={"models": [model]} | ({"weights": job.weights} if job.weights else {}))
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Path(scratch, "recipe.toml")
        recipe.write_text(recipe_grid(model, job.weights or "pretrained"), encoding="utf-8")
        return read_grid(recipe)


@contextmanager
def watching_files() -> Iterator[set[str]]:
    """The files that Python code opens only to read, filled in on leaving. An estimator's weights are among them."""
    read, written, watching = set[str](), set[str](), True

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and watching and not isinstance(arguments[0], int):
            path, _, flags = arguments
            (written if flags & (os.O_WRONLY | os.O_RDWR) else read).add(str(Path(os.fsdecode(path)).absolute()))

    sys.addaudithook(note)
    try:
        yield read
    finally:
        watching = False  # A hook cannot be removed.
        read -= written


def measure(folder: Path) -> None:
    job, earlier = Job.model_validate_json((folder / JOB).read_bytes()), Witness.read(folder)
    if any(stamp(file) != then for file, then in earlier.files.items()) or not earlier.modules:
        shutil.rmtree(folder / RUN, ignore_errors=True)
        earlier = Witness()
    (folder / WITNESS).unlink(missing_ok=True)  # The records of a process that is killed have no witness.
    error: str | None = "it was interrupted"
    exit_code = TfmcertError.exit_code
    try:
        with watching_files() as opened:
            tally = runner.run(settings_of(job), folder / RUN, say=print, vouched=VOUCHED)
        error, exit_code = None, tally.exit_code
    except TfmcertError as failure:
        error, exit_code = str(failure), failure.exit_code
    except (Exception, SystemExit) as failure:
        error = summary(failure)
    finally:
        inputs = (f for f in opened - {str(job.grid)} if not f.startswith((*SYSTEM, str(folder))) and f[-4:] != ".pyc")
        files, modules = earlier.files | {file: stamp(file) for file in inputs}, earlier.modules | _imported()
        witness = Witness(modules=modules, files=files, error=error, exit_code=exit_code)
        write_text(folder / WITNESS, json.dumps(witness.model_dump()))


def _imported() -> dict[str, str]:
    """Their own dictionaries are read, since a lazy module would import more when asked for an attribute."""
    contents = [vars(module) for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    files = {str(each.get("__name__")): each.get("__file__") for each in contents}
    return {name: file for name, file in files.items() if isinstance(file, str) and name != "__main__"}


def _interrupt_once(*_: object) -> None:
    """Ctrl-C reaches this process, and then its parent's request to stop, which must not cut the witness short."""
    for number in STOPPING:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}")
    for stopping in STOPPING:
        signal.signal(stopping, _interrupt_once)
    try:
        measure(Path(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
