"""The user's CSV, TSV, ARFF, Excel or Parquet file."""

import gzip
import re
import warnings
import zipfile
import zlib
from io import StringIO
from pathlib import Path

import arff
import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from tfmcert.data.features import check_width
from tfmcert.errors import InputError, TfmcertWarning, summary

# MERGED
# Which of a sheet's lines are the header and the observations.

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


# MERGED
# Text cells to numbers, dates and categories. What could be read two ways is an error, never a guess.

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


# MERGED
# ARFF, the format of Weka and OpenML.

ATTRIBUTE = re.compile(r"""^[ \t]*@attribute[ \t]+('[^'\n]*'|"[^"\n]*"|\S+)[ \t]+(\S.*)$""", re.I | re.M)


def is_arff(text: str) -> bool:
    return re.match(r"(?:\s|%.*+)*+@relation\s", text, re.I) is not None


def parse_arff(text: str, name: str) -> pd.DataFrame:
    dates: list[bool] = []

    def declared_safely(attribute: re.Match[str]) -> str:
        """The library cuts the decimals off an `integer`, which the format allows, and knows no `date`."""
        kind = attribute[2].strip()
        dates.append(kind.lower().startswith("date"))
        return (
            f"@attribute {attribute[1]} {'string' if dates[-1] else 'numeric' if kind.lower() == 'integer' else kind}"
        )

    try:
        content = arff.loads(ATTRIBUTE.sub(declared_safely, text))
    except arff.ArffException as error:
        raise InputError(f"{name} is not valid ARFF ({_message(error)}); correct it, or save it as CSV") from error
    frame = pd.DataFrame(content["data"], columns=[attribute for attribute, _ in content["attributes"]])
    for (attribute, kind), is_date in zip(content["attributes"], dates, strict=True):
        column = frame[attribute]
        if is_date and column.notna().any():
            frame[attribute] = dates_or_text(column, name)
        elif kind != "STRING" and (numbers := pd.to_numeric(column, errors="coerce")).count() == column.count():
            frame[attribute] = numbers.astype(float)  # Nominal numbers too, as they would be in a CSV file.
    return frame


def _message(error: arff.ArffException) -> str:
    try:
        return summary(error)
    except (TypeError, ValueError):  # The library formats the message again, with the user's percent signs in it.
        return f"{type(error).__name__} at line {error.line}"


MAX_BYTES = 256 * 2**20
"""Of a file, and of what a gzipped file or a workbook unpacks to."""
MAX_CELLS = 50_000_000
SAMPLE_LINES = 40


def read_file(path: Path) -> pd.DataFrame:
    suffix = path.suffix.lower()
    try:
        _check_size(path, path.stat().st_size)
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path)
        if suffix in (".xlsx", ".xlsm"):
            cells, separator = _read_workbook(path), ""
        elif is_arff(text := _read_text(path)) or path.name.lower().endswith((".arff", ".arff.gz")):
            _check_shape(path, text.count("\n"), len(ATTRIBUTE.findall(text)))
            return parse_arff(text, path.name)
        else:
            cells, separator = _split_cells(path, text)
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text; save it as CSV UTF-8, .xlsx or Parquet") from error
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path.name} ({summary(error)})") from error
    frame = parse_cells(below_header(cells, path.name), path.name, separator)
    refuse_sums(frame, path.name)
    return frame


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path.name} is over {MAX_BYTES >> 20} MiB; a sample of a few thousand rows is enough")


def _check_shape(path: Path, rows: int, columns: int) -> None:
    check_width(path.name, columns - 1)
    if rows * columns > MAX_CELLS:
        raise InputError(f"{path.name} has over {MAX_CELLS:,} cells; a sample of a few thousand rows is enough")


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow.parquet import read_metadata

    about = read_metadata(path)
    _check_shape(path, about.num_rows, about.num_columns)
    return pd.read_parquet(path)


def _read_workbook(path: Path) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    with pd.ExcelFile(path) as workbook:
        for sheet in workbook.book.worksheets:  # one stray cell far to the right would pad every row out to it
            check_width(path.name, (sheet.max_column or 1) - 1)
        sheets = pd.read_excel(workbook, sheet_name=None, header=None, dtype=str, na_filter=False)
    tables = {name: cells for name, cells in sheets.items() if min(cells.shape) > 1}
    if len(tables) > 1:
        raise InputError(f"{path.name} has tables on the sheets {list(tables)}; save the one to use on its own")
    return next(iter(tables.values()), pd.DataFrame(dtype=str))


def _read_text(path: Path) -> str:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as stream:
        text = stream.read(MAX_BYTES + 1)
    _check_size(path, len(text))
    if "\0" in text:
        raise InputError(f"{path.name} holds NUL characters, so it is not plain text; save it as CSV UTF-8")
    return text


def _split_cells(path: Path, text: str) -> tuple[pd.DataFrame, str]:
    import clevercsv

    sample = [line for line in text.split("\n", SAMPLE_LINES)[:SAMPLE_LINES] if line.strip()]
    if not sample:
        raise InputError(f"{path.name} is empty")
    dialect = clevercsv.Detector().detect("\n".join(sample), delimiters=[",", ";", "\t", "|"])
    if dialect is None or not dialect.delimiter:
        raise InputError(f"{path.name} has no columns separated by commas, semicolons, tabs or bars")
    width = 1 + max(line.count(dialect.delimiter) for line in sample)
    _check_shape(path, text.count("\n"), width)
    cells = pd.read_csv(
        StringIO(text),
        sep=dialect.delimiter,
        names=range(width),
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return cells, dialect.delimiter
