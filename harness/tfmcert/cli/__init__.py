"""The command line. Commands import the numerics when they run, so that `--help` answers at once."""

import sys
import traceback
import warnings
from typing import Annotated, Any

import typer

from tfmcert.cli import certify, checks, reproduce, runs
from tfmcert.cli.terminal import note
from tfmcert.errors import TfmcertError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    certify.certify,
    checks.validate,
    checks.calibrate,
    checks.models,
    runs.run,
    runs.gate,
    runs.report,
    reproduce.reproduce,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        import tfmcert

        print(tfmcert.__version__)
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Certify how tabular foundation models process their context labels.

    Exit codes: 0 done or passed, 1 a gate or check failed, 2 bad input, 3 could not run or decide.
    """


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="tfmcert")
        except TfmcertError as error:
            note(f"error: {error}")
            sys.exit(error.exit_code)
        except MemoryError:
            note("error: ran out of memory; use a smaller table, fewer rows or a smaller grid")
            sys.exit(TfmcertError.exit_code)
        except Exception:  # a bug; Python's own exit code for it would read as a failed gate
            traceback.print_exc()
            sys.exit(TfmcertError.exit_code)
