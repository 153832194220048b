"""What can go wrong, sorted by who can fix it. Every message is one line: the cause, then the fix."""

import difflib
from collections.abc import Iterable


class TfmcertError(Exception):
    """The work could not be done."""

    exit_code = 3


class InputError(TfmcertError, ValueError):
    """An argument, table or checkpoint is wrong."""

    exit_code = 2


class UnavailableError(TfmcertError):
    """A package, download, device or amount of memory is not to be had on this machine."""


class AssumptionError(TfmcertError):
    """A model does not behave as a measurement needs it to, so no number is given."""


class TfmcertWarning(UserWarning):
    """The result stands, with a caveat."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = list(known)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return InputError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return InputError(f"unknown {kind} {name!r}; choose from {listed}")


def summary(error: BaseException) -> str:
    """Another library's error, cut to fit inside one of our one-line messages."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:200]}" if text else type(error).__name__
