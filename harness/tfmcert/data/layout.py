"""Which of a sheet's lines are the header and the observations."""

import warnings

import numpy as np
import pandas as pd

from tfmcert.errors import InputError, TfmcertWarning

NUMBER = r"[-+.,\deE]*\d"
TOTAL = "(grand )?totals?:?|sum:?|mean:?|average:?"
SUMMED_VALUES = 5
"""A value may well be the sum of fewer than this many by chance."""


def below_header(cells: pd.DataFrame, name: str) -> pd.DataFrame:
    """Drop blank rows and columns and any title, and name the columns. The index keeps the line numbers."""
    cells = cells.apply(lambda column: column.str.normalize("NFKC").str.strip()).set_axis(range(1, len(cells) + 1))
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any()]
    filled = (cells != "").sum(axis=1)
    if filled.empty or filled.max() < 2:
        raise InputError(f"{name} needs a target column and at least one feature")
    header_line = (filled >= max(2, filled.median() - 1)).idxmax()
    header, body = cells.loc[header_line], cells.loc[header_line + 1 :]
    named, used = header != "", (body != "").any()
    _check_header(header[named], body.loc[:, named], f"line {header_line} of {name}")
    nameless = ~named & used
    if nameless.iloc[1:].any():
        line = (body.loc[:, nameless].iloc[:, -1] != "").idxmax()
        raise InputError(f"line {line} of {name} has a value under no column name; check the header and the separator")
    if len(body):
        _refuse_named_total(body, name)
    if title := [str(line) for line in cells.index if line < header_line]:
        _warn(f"line {', '.join(title)} of {name} is taken as a title and left out")
    if nameless.any():
        _warn(f"the unnamed first column of {name} is taken as row names and left out")
    if len(body) and (empty := list(header[named & ~used])):
        _warn(f"{name} has no values under {empty}; if those hold formulas, open and save it in a spreadsheet program")
    return body.loc[:, named].set_axis(list(header[named]), axis=1)


def _check_header(header: pd.Series, body: pd.DataFrame, where: str) -> None:
    """Whole numbers can be names, such as years or the positions that pandas writes."""
    if list(header) == [str(number) for number in range(len(header))]:
        return
    numeric, over_numbers = header.str.fullmatch(NUMBER), body.head().apply(lambda c: c.str.fullmatch(NUMBER)).any()
    like_data = over_numbers.any() and numeric[over_numbers].all()
    if numeric.all() or (like_data and not header[over_numbers].str.isdecimal().all()):
        raise InputError(f"{where} holds numbers where the column names should be; add a header")
    if like_data:
        _warn(f"{where} is taken as the header, though it holds numbers; if it is an observation, add a header")


def _refuse_named_total(body: pd.DataFrame, name: str) -> None:
    last = body.iloc[-1]
    for column, word in last[last.str.fullmatch(TOTAL, case=False)].items():
        if (body[column] == word).sum() == 1:
            raise InputError(f"line {body.index[-1]} of {name} is a {word!r} row and not an observation; remove it")


def refuse_sums(frame: pd.DataFrame, name: str) -> None:
    """A last row of totals, under any name or none."""
    numbers = frame.select_dtypes("number").to_numpy(dtype=np.float64)
    above, last = np.nan_to_num(numbers[:-1], posinf=0, neginf=0), numbers[-1:].ravel()
    if len(above):
        telling = np.isfinite(last) & (last != 0) & (np.count_nonzero(above, axis=0) >= SUMMED_VALUES)
        if telling.any() and np.isclose(above.sum(0), last, rtol=1e-4, atol=0)[telling].mean() >= 0.5:
            raise InputError(f"the last row of {name} holds the columns' totals and not an observation; remove it")


def _warn(message: str) -> None:
    warnings.warn(message, TfmcertWarning, stacklevel=3)
