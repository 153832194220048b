"""The command line. Commands import the numerics when they run, so that `--help` answers at once."""

import argparse
import io
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tfmcert.cli.terminal import note
from tfmcert.errors import TfmcertError
from tfmcert.startup import preload

GROUPS = {
    "Everyday commands": ("check", "compare", "bisect", "init", "models"),
    "Stored runs and baselines": ("run", "gate", "report"),
    "Research commands": ("certify", "gain", "reproduce", "validate", "calibrate"),
}


class Grouped(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(9), self.commands[name].get_short_help_str(100)) for name in names])


app = typer.Typer(
    cls=Grouped, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for name in chain(*GROUPS.values()):
    app.command()(getattr(import_module(f"tfmcert.cli.commands.{name}"), name))


def _print_version(asked: bool) -> None:
    if asked:
        import tfmcert

        print(tfmcert.__version__)
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Test a release of a tabular foundation model: its behaviour, its drift, and how it processes labels.

    Exit codes: 0 done or passed, 1 a gate or check failed, 2 bad input, 3 could not run or decide.
    """


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


def _withdraw_earlier_run(arguments: list[str]) -> None:
    """This comes before the arguments are checked, so that no refusal leaves an earlier run passing for this one."""
    if arguments[:1] in (["run"], ["reproduce"]) and not {"--help", "--list"} & set(arguments):
        from tfmcert.store.withdrawal import withdraw

        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--out", type=Path)
        with suppress(argparse.ArgumentError):
            if folder := parser.parse_known_args(arguments)[0].out:
                withdraw(folder)


@contextmanager
def _terminating_as_interrupt() -> Iterator[None]:
    """A CI system cancels a job with SIGTERM, which would leave a half-written file and workers behind."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected on Windows it is cp1252, which lacks most letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), _terminating_as_interrupt():
        warnings.showwarning = _show_warning
        try:
            _withdraw_earlier_run(sys.argv[1:] if arguments is None else arguments)
            if (
                arguments is None
                and sys.argv[2:]
                and sys.argv[1] in chain(*GROUPS.values())
                and "--help" not in sys.argv
            ):
                preload("tfmcert.measure.pipeline")
            app(arguments, prog_name="tfmcert")
        except TfmcertError as error:
            note(f"error: {error}")
            sys.exit(error.exit_code)
        except OSError as error:
            if error.filename is None:
                note(*traceback.format_exc().splitlines())
            else:
                note(f"error: cannot use {error.filename}: {error.strerror}")
            sys.exit(TfmcertError.exit_code)
        except MemoryError:
            note("error: ran out of memory; use a smaller table, fewer rows or a smaller grid")
            sys.exit(TfmcertError.exit_code)
        except Exception:  # This is a bug, and Python's own exit code for it would read as a failed gate.
            note(*traceback.format_exc().splitlines())
            sys.exit(TfmcertError.exit_code)
