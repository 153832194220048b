"""Tells an error that a user could act on from a crash in the estimator's insides."""

import dis
import re
import sys
import traceback
from collections.abc import Collection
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
    "flags": "truth values beside numbers",
    "text": "strings and categories",
    "untyped": "strings and numbers in one array",
    "jumbled": "strings and numbers in one column",
    "retyped": "a column of one type in the context and another in the queries",
    "repeated": "two columns of one name",
    "dates": "dates",
    "durations": "durations",
    "names": "classes named by strings",
    "column": "labels in a column",
    "invalid": "cells beyond float32, and missing labels",
    "settings": "other global settings",
}
"""What an estimator may refuse."""
PROBES = {
    "frames": "values/frame",
    "series": "values/series",
    "flags": "tables/flags",
    "missing": "tables/missing-in-every-row",
    "text": "tables/familiar-words",
    "dates": "tables/dates",
    "names": "tables/named-classes",
}
"""An estimator that manages the plainest input of one of these kinds has shown that it takes the kind."""
STRICT = frozenset({"unusual", "featureless", "classes"})
"""These it may refuse only on purpose."""

_ARRAY_LIBRARIES = {"numpy", "pandas", "scipy", "torch"}
_GENERAL_LIBRARIES = {*_ARRAY_LIBRARIES, *sys.stdlib_module_names, "sklearn", "joblib", "pyarrow", "tfmcert"}
_ABOUT_A_SHAPE = re.compile(r"\b0 (feature|sample)|X has \d+ features|inconsistent numbers|Expected 2D")
_ABOUT_A_CELL = re.compile(r"contains? (NaN|infinity|infs)")
_ABOUT_THE_INPUT = re.compile(
    r"\b(X|y|nans?|inf\w*|fit\w*)\b|row|sample|example|observ|instance|point|quer|context|train|feature|column|dimension"
    r"|class|label|target|value|data|input|table|array|frame|list|type|string|text|categor|date|missing|numer|float"
    r"|finite|constant|varia|support|requir|must|only|need|expect|cannot|can't|allow|at (least|most)|too \w+",
    re.IGNORECASE,
)
_ABOUT_ITSELF = re.compile(
    r"internal|\bbug\b|report this|unreachable|invariant|should (not|never) (happen|be reach)", re.I
)
_WORD = re.compile(r"[A-Za-z]\w+")
_NO_SUCH_OPTION = re.compile(r"unexpected keyword argument|Invalid parameter|validation errors? for|is not a valid")
_NO_SUCH_VALUE = re.compile(r"unknown|unrecogni[sz]ed|must be one of|expected one of", re.IGNORECASE)


def is_refusal(error: BaseException, needs: Collection[str] = (), options: object = "") -> bool:
    """Whether someone raised it on purpose, with a message about the input or the options that were really given."""
    last, message = innermost(error), str(error)
    code = last.tb_frame.f_code
    raised = code.co_filename.endswith(".pyx") or dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    on_purpose = raised and isinstance(error, ValueError | TypeError | RuntimeError)
    # No table here is misshapen, and only some have a cell that is not finite: such a complaint is about another.
    finite = "missing" not in needs and "invalid" not in needs
    misplaced = _ABOUT_A_SHAPE.search(message) or (finite and _ABOUT_A_CELL.search(message))
    explains = (_ABOUT_THE_INPUT.search(message) or _names(error, options)) and not _ABOUT_ITSELF.search(message)
    return bool(on_purpose and explains and not misplaced and _package(last.tb_frame) not in _ARRAY_LIBRARIES)


def denies_a_value(error: BaseException) -> bool:
    return bool(_NO_SUCH_VALUE.search(str(error)))


def is_from_a_library(error: BaseException) -> bool:
    return _package(innermost(error).tb_frame) in _GENERAL_LIBRARIES


def _names(error: BaseException, options: object) -> bool:
    return not set(_WORD.findall(str(error))).isdisjoint(_WORD.findall(repr(options)))


def lacks_option(error: BaseException, options: object) -> bool:
    """Whether the error says that this release lacks one of the `options`, by its name or by its value."""
    return _names(error, options) and bool(_NO_SUCH_OPTION.search(str(error)))


def is_ours(error: BaseException) -> bool:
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
