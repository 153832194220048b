"""Text cells to numbers, dates and categories. What could be read two ways is an error, never a guess."""

import re
import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from tfmcert.errors import InputError, TfmcertWarning

MISSING = ["", "?", "-", "na", "n/a", "#n/a", "nan", "<na>", "null", "none"]
DECORATION = "[ '$%€£¥\u00a0\u2019\u202f]"
"""Currency and percent signs, and the spaces and apostrophes that group thousands."""
GROUPING = {".": ",", ",": "."}
"""For each decimal mark, the mark between thousands."""
UNGUESSED_DATES = {
    r"\d\d?/\d\d?/\d\d": ("%d/%m/%y", "%m/%d/%y"),
    r"\d\d-\d\d-\d\d": ("%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    r"\d\d\.\d\d\.\d\d": ("%d.%m.%y",),
    r"\d\d?-[A-Za-z]{3}-\d\d": ("%d-%b-%y",),
    r"[\d/]+ [\d:]+ [AP]M": ("%d/%m/%Y %I:%M:%S %p", "%m/%d/%Y %I:%M:%S %p"),
}
"""What spreadsheets write and pandas does not guess, with every way to read each."""


def parse_cells(cells: pd.DataFrame, name: str, separator: str) -> pd.DataFrame:
    """`cells` holds stripped text, indexed by line number."""
    columns = [column.mask(column.str.lower().isin(MISSING)) for _, column in cells.items()]
    read = [_digits(column, name) for column in columns]
    numeric = {index: digits for index, digits in enumerate(read) if digits is not None and digits.dtype != "category"}
    decimal = _decimal_mark(pd.concat(numeric.values()).dropna(), name, separator) if numeric else "."
    for index, column in enumerate(columns):
        if index in numeric:
            columns[index] = numeric[index].str.replace(GROUPING[decimal], "").str.replace(",", ".").astype(float)
        else:
            columns[index] = dates_or_text(column, name) if read[index] is None else read[index]
    return pd.concat(columns, axis=1).reset_index(drop=True)


def _is_number(text: pd.Series, decimal: str) -> pd.Series:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{GROUPING[decimal]}]\d{{3}})+"
    number = rf"(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?"
    return text.str.fullmatch(rf"[-+]?(?:{number}|inf|infinity)", case=False)


def _digits(column: pd.Series, name: str) -> pd.Series | None:
    """The column without decoration if it holds numbers, as categories if only some are, and None if none is."""
    digits = column.str.replace(DECORATION, "", regex=True).str.replace("\u2212", "-")
    digits = digits.str.replace(r"^\((.+)\)$", r"-\1", regex=True).str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
    present = digits.dropna()
    numbers = _is_number(present, ".") | _is_number(present, ",")
    if numbers.all():
        return digits
    line = numbers.idxmin()
    mixed = f"column {column.name!r} of {name} holds numbers, but line {line} is not numeric: {column[line]!r}"
    # A few values that each recur are categories, such as 1, 2, 3 and "4+".
    distinct = present[numbers].nunique()
    if numbers.mean() >= 0.9 or (distinct > present[~numbers].nunique() and distinct > min(10, numbers.sum() / 2)):
        raise InputError(f"{mixed}; correct it, or leave it empty if it is missing")
    if numbers.any():
        warnings.warn(f"{mixed}, so it is read as categories", TfmcertWarning, stacklevel=2)
        return column.astype("category")
    return None


def _decimal_mark(numbers: pd.Series, name: str, separator: str) -> str:
    with_point, with_comma = _is_number(numbers, "."), _is_number(numbers, ",")
    if not with_point.all() and not with_comma.all():
        raise InputError(
            f"{name} mixes decimal points ({numbers[~with_comma].iloc[0]}) and decimal commas "
            f"({numbers[~with_point].iloc[0]}); use one of them"
        )
    if with_point.all() and with_comma.all():
        # Semicolons are how spreadsheets save in the locales where 1.234 is a whole number.
        doubtful = numbers[numbers.str.contains("[.,]" if separator == ";" else ",")]
        if len(doubtful):
            raise InputError(
                f"{doubtful.iloc[0]} on line {doubtful.index[0]} of {name} could be a decimal or thousands; "
                "save it with commas between columns and no thousands separators"
            )
    return "." if with_point.all() else ","


def dates_or_text(column: pd.Series, name: str) -> pd.Series:
    text = column.str.removesuffix(" UTC")
    first = text.dropna().iloc[0]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        layouts = {guess_datetime_format(first, dayfirst=dayfirst) for dayfirst in (False, True)} - {None}
    layouts = {"ISO8601" if layout.startswith("%Y-") else layout for layout in layouts if "%Y-%d" not in layout}
    layouts.update(*(known for pattern, known in UNGUESSED_DATES.items() if re.fullmatch(pattern, first)))
    readings = [pd.to_datetime(text, format=layout, errors="coerce", utc=True) for layout in sorted(layouts)]
    complete = [dates for dates in readings if dates.isna().equals(column.isna())]
    if any(not complete[0].equals(other) for other in complete[1:]):
        raise InputError(
            f"the dates in column {column.name!r} of {name}, such as {first}, could be day first or month first; "
            "write them as YYYY-MM-DD"
        )
    return complete[0] if complete else column
