"""From a sheet of text cells to a data frame: where the table lies, and what each column holds.

What could be read in two ways is an error, never a guess. A warning quotes no cell, since it may reach a job summary.
"""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from tfmcert.data.features import look_like_numbers
from tfmcert.errors import InputError, TfmcertWarning

NUMBER = r"[-+.,\deE]*\d"
TOTAL = "(grand )?totals?:?|sum:?|mean:?|average:?"
SUMMED_VALUES = 5
"""A value may well be the sum of fewer than this many by chance."""
MISSING = ["", "?", "-", "na", "n/a", "#n/a", "nan", "<na>", "null", "none"]
FLAGS = {"true": True, "false": False}
STRAY_VALUES = 5
"""A column with more different strings than this among its numbers holds codes, as of tickets or invoices."""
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


def header_of(cells: pd.DataFrame) -> pd.Series:
    """The first line that is about as full as those below it. The result is named by that line's number."""
    return _header(_trimmed(cells))


def _trimmed(cells: pd.DataFrame) -> pd.DataFrame:
    """Without blank rows and columns, and indexed by line number."""
    cells = cells.apply(lambda column: column.str.normalize("NFC").str.replace("\u00a0", " ").str.strip())
    cells = cells.set_axis(range(1, len(cells) + 1))
    return cells.loc[(cells != "").any(axis=1), (cells != "").any()]


def _header(cells: pd.DataFrame) -> pd.Series:
    filled = (cells != "").sum(axis=1)
    if filled.empty or filled.max() < 2:
        return pd.Series(dtype=str)
    return cells.loc[(filled >= max(2, filled.median() - 1)).idxmax()]


def below_header(cells: pd.DataFrame, name: str) -> pd.DataFrame:
    """Drop blank rows and columns and any title or footnote, and name the columns. The index keeps the line numbers."""
    cells = _trimmed(cells)
    if (header := _header(cells)).empty:
        raise InputError(f"{name} needs a target column and at least one feature")
    header_line = header.name
    body = cells.loc[header_line + 1 :]
    named, used = header != "", (body != "").any()
    _check_header(header[named], body.loc[:, named], f"line {header_line} of {name}")
    nameless = ~named & used
    if nameless.iloc[1:].any():
        line = (body.loc[:, nameless].iloc[:, -1] != "").idxmax()
        raise InputError(f"line {line} of {name} has a value under no column name; check the header and the separator")
    if footnote := _footnote(body):
        _warn(f"line {', '.join(map(str, footnote))} of {name} is taken as a footnote and left out")
        body = body.drop(footnote)
    if len(body):
        _refuse_named_total(body, name)
    if title := [str(line) for line in cells.index if line < header_line]:
        _warn(f"line {', '.join(title)} of {name} is taken as a title and left out")
    if nameless.any():
        _warn(f"the unnamed first column of {name} is taken as row names and left out")
    if len(body) and (empty := list(header[named & ~used])):
        _warn(f"{name} has no values under {empty}; if those hold formulas, open and save it in a spreadsheet program")
    return body.loc[:, named].set_axis(_numbered_repeats(header[named]), axis=1)


def _footnote(body: pd.DataFrame) -> list[int]:
    """The last lines that are empty but for their first cell, whose text occurs in no observation."""
    first, rest = body.iloc[:, 0], body.iloc[:, 1:]
    is_bare = ~(rest != "").any(axis=1)
    is_note = is_bare & ~first.str.fullmatch(NUMBER) & ~first.isin(first[~is_bare])
    return list(body.index[is_note[::-1].cummin()[::-1]]) if rest.shape[1] > 1 and not is_note.all() else []


def _numbered_repeats(names: pd.Series) -> list[str]:
    """A second `size` becomes `size.1`, as in pandas."""
    counts = names.groupby(names).cumcount()
    return [f"{name}.{count}" if count else name for name, count in zip(names, counts, strict=True)]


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


def _refuse_sums(frame: pd.DataFrame, name: str) -> None:
    """A last row of totals, under any name or none."""
    numbers = frame.select_dtypes("number").to_numpy(dtype=np.float64)
    above, last = np.nan_to_num(numbers[:-1], posinf=0, neginf=0), numbers[-1:].ravel()
    if len(above):
        telling = np.isfinite(last) & (last != 0) & (np.count_nonzero(above, axis=0) >= SUMMED_VALUES)
        if telling.any() and np.isclose(above.sum(0), last, rtol=1e-4, atol=0)[telling].mean() >= 0.5:
            raise InputError(f"the last row of {name} holds the columns' totals and not an observation; remove it")


def _warn(message: str) -> None:
    warnings.warn(message, TfmcertWarning, stacklevel=3)


def parse_cells(cells: pd.DataFrame, name: str, separator: str) -> pd.DataFrame:
    """`cells` holds stripped text, indexed by line number. The columns get the dtypes that pandas would give them."""
    written = [column for _, column in cells.items()]
    columns = [column.mask(column.str.lower().isin(MISSING)) for column in written]
    read = [_digits(column, name) for column in columns]
    numeric = {index: digits for index, digits in enumerate(read) if digits is not None}
    decimal = _decimal_mark(pd.concat(numeric.values()).dropna(), name, separator) if numeric else "."
    for index, column in enumerate(columns):
        if index in numeric:
            digits = numeric[index].str.replace(GROUPING[decimal], "").str.replace(",", ".")
            is_whole = digits.notna().all() and digits.str.fullmatch(r"[-+]?\d{1,18}").all()
            columns[index] = digits.astype(object).astype(np.int64 if is_whole else np.float64)
        elif column.dropna().str.lower().isin(FLAGS).all():
            columns[index] = column.str.lower().map(FLAGS)
        elif pd.api.types.is_datetime64_any_dtype(dates := dates_or_strings(column, name)):
            columns[index] = dates
        else:
            # Among strings these are levels, as in none, mild and severe, or + and -.
            levels = ["none", "NONE", *["-"] * bool((column == "+").any())]
            columns[index] = column.mask(written[index].isin(levels), written[index])
    frame = pd.concat(columns, axis=1).reset_index(drop=True)
    _refuse_sums(frame, name)
    return frame


def _is_number(text: pd.Series, decimal: str) -> pd.Series:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{GROUPING[decimal]}]\d{{3}})+"
    number = rf"(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?"
    return text.str.fullmatch(rf"[-+]?(?:{number}|inf|infinity)", case=False)


def _digits(column: pd.Series, name: str) -> pd.Series | None:
    """The column without decoration if it holds numbers, and otherwise None."""
    digits = column.str.normalize("NFKC").str.replace(DECORATION, "", regex=True).str.replace("\u2212", "-")
    digits = digits.str.replace(r"^\((.+)\)$", r"-\1", regex=True).str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
    present = digits.dropna()
    numbers = _is_number(present, ".") | _is_number(present, ",")
    if numbers.all():
        return digits
    line = numbers.idxmin()
    mixed = f"column {column.name!r} of {name} holds numbers, but line {line} is not numeric"
    # A few values that each recur are categories, such as 1, 2, 3 and "4+".
    distinct, strays = present[numbers].nunique(), present[~numbers].nunique()
    if strays <= STRAY_VALUES and (numbers.mean() >= 0.9 or distinct > max(strays, min(10, numbers.sum() / 2))):
        raise InputError(f"{mixed}: {column[line]!r:.60}; correct it, or leave it empty if it is missing")
    if numbers.any() and not look_like_numbers(column.dropna().unique()):  # Those are reported for any frame.
        _warn(f"{mixed}, so it is read as categories")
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


def dates_or_strings(column: pd.Series, name: str) -> pd.Series:
    """Dates are in UTC if the first one has a time zone, and otherwise have none."""
    text = column.str.normalize("NFKC").str.removesuffix(" UTC")
    first = text.dropna().iloc[0]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        layouts = {guess_datetime_format(first, dayfirst=dayfirst) for dayfirst in (False, True)} - {None}
    layouts = {"ISO8601" if layout.startswith("%Y-") else layout for layout in layouts if "%Y-%d" not in layout}
    layouts |= {layout.replace("%B", "%b") for layout in layouts}  # "May" is both a whole name and a short one.
    layouts.update(*(known for pattern, known in UNGUESSED_DATES.items() if re.fullmatch(pattern, first)))
    readings = [pd.to_datetime(text, format=layout, errors="coerce", utc=True) for layout in sorted(layouts)]
    complete = [dates for dates in readings if dates.isna().equals(column.isna())]
    if any(not complete[0].equals(other) for other in complete[1:]):
        raise InputError(
            f"the dates in column {column.name!r} of {name}, such as {first}, could be day first or month first; "
            "write them as YYYY-MM-DD"
        )
    if not complete:
        return column
    has_zone = re.search(r":\d\d(\.\d+)? ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)$", column.dropna().iloc[0])
    return complete[0] if has_zone else complete[0].dt.tz_localize(None)
