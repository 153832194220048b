"""The command line. Commands import the numerics when they run, so that `--help` answers at once."""

import argparse
import pkgutil
import sys
import traceback
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tfmcert.cli import commands
from tfmcert.cli.options import Job
from tfmcert.cli.terminal import note
from tfmcert.errors import TfmcertError

MODULES = {name: import_module(f"{commands.__name__}.{name}") for _, name, _ in pkgutil.iter_modules(commands.__path__)}


class ByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for job in Job:
            names = [name for name, module in MODULES.items() if module.JOB is job]
            names.sort(key=lambda name: getattr(MODULES[name], "PLACE", len(names)))
            with formatter.section(job.value):
                formatter.write_dl([(name.ljust(9), self.commands[name].get_short_help_str(100)) for name in names])


app = typer.Typer(
    cls=ByJob, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for name, module in MODULES.items():
    app.command()(getattr(module, name))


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


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            _withdraw_earlier_run(sys.argv[1:] if arguments is None else arguments)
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
