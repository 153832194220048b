"""Tells an error that a user could act on from a crash in the estimator's insides."""

import dis
import re
import sys
import traceback
from pathlib import Path
from types import FrameType, TracebackType

INPUTS = {
    "unusual": "finite numbers of an unusual dtype, size or pattern",
    "featureless": "a table in which no column varies",
    "classes": "more than ten classes",
    "tiny": "one or two rows, or a single class",
    "frames": "data frames",
    "series": "labels in a series",
    "lists": "lists",
    "objects": "numbers of dtype object",
    "extension": "pandas' nullable and Arrow dtypes",
    "mixing": "a data frame in one call and an array in another",
    "reordered": "queries whose columns are in another order",
    "missing": "missing cells",
    "markers": "None and pandas.NA for a missing cell",
    "text": "text and categories",
    "untyped": "words and numbers in one array",
    "jumbled": "words and numbers in one column",
    "retyped": "a column of one type in the context and another in the queries",
    "repeated": "two columns of one name",
    "dates": "dates",
    "names": "classes named by text",
    "column": "labels in a column",
    "invalid": "cells beyond float32, and missing labels",
    "settings": "other global settings",
}
"""What an estimator may refuse."""
STRICT = frozenset({"unusual", "featureless", "classes"})
"""These it may refuse only on purpose."""

_ARRAY_LIBRARIES = {"numpy", "pandas", "scipy", "torch"}
_GENERAL_LIBRARIES = {*_ARRAY_LIBRARIES, *sys.stdlib_module_names, "sklearn", "joblib", "pyarrow", "tfmcert"}
_ABOUT_A_SHAPE = re.compile(r"\b0 (feature|sample)|X has \d+ features|inconsistent numbers|Expected 2D")
_ABOUT_A_CELL = re.compile(r"contains? (NaN|infinity|infs)")
_WORD = re.compile(r"[A-Za-z]\w+")
_NO_SUCH_OPTION = re.compile(r"unexpected keyword argument|Invalid parameter|validation errors? for|is not a valid")


def is_deliberate(error: Exception, needs: frozenset[str]) -> bool:
    """Whether someone raised it with a message, about the input that was really given."""
    last = innermost(error)
    code = last.tb_frame.f_code
    raised = code.co_filename.endswith(".pyx") or dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    message = str(error)
    # No table here is misshapen, and only some have a cell that is not finite: such a complaint is about another.
    finite = not needs & {"missing", "invalid"}
    misplaced = _ABOUT_A_SHAPE.search(message) or (finite and _ABOUT_A_CELL.search(message))
    explains = isinstance(error, ValueError | TypeError | AssertionError | RuntimeError) and bool(message)
    return raised and explains and _package(last.tb_frame) not in _ARRAY_LIBRARIES and not misplaced


def lacks_option(error: Exception, options: object) -> bool:
    """Whether the error says that this release lacks one of the `options`, by its name or by its value."""
    named = set(_WORD.findall(str(error))) & set(_WORD.findall(repr(options)))
    return bool(named and _NO_SUCH_OPTION.search(str(error)))


def is_ours(error: Exception) -> bool:
    """Whether it is a relation's or a reader's own assertion."""
    return isinstance(error, AssertionError) and _package(innermost(error).tb_frame) == "tfmcert"


def innermost(error: BaseException) -> TracebackType:
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    return last


def place(error: BaseException) -> str:
    """The last call in code that the estimator's author wrote, since that is where a repair would begin."""
    calls = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, line) for frame, line in calls if _package(frame) not in _GENERAL_LIBRARIES]
    frame, line = (own or calls)[-1]
    return f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}, line {line})"


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]
