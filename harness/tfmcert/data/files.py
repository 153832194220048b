"""The user's CSV, TSV, ARFF, Excel or Parquet file, as a data frame."""

import gzip
import re
import warnings
import zipfile
import zlib
from io import StringIO
from pathlib import Path

import arff
import pandas as pd

from tfmcert.data.cells import below_header, dates_or_strings, header_of, parse_cells
from tfmcert.data.features import check_width
from tfmcert.data.table import find_column, loosely, require_rows
from tfmcert.errors import InputError, TfmcertWarning, summary, unknown

MAX_BYTES = 256 * 2**20
"""Of a file, and of what a gzipped file or a workbook unpacks to."""
MAX_CELLS = 50_000_000
SAMPLE_LINES = 40
ATTRIBUTE = re.compile(r"""^[ \t]*@attribute[ \t]+('[^'\n]*'|"[^"\n]*"|\S+)[ \t]+(\S.*)$""", re.I | re.M)


def read_file(path: Path, target: str | None = None, at_least: int = 0) -> pd.DataFrame:
    """`target` chooses among the sheets of a workbook."""
    suffix = path.suffix.lower()
    try:
        _check_size(path, path.stat().st_size)
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path)
        if suffix in (".xlsx", ".xlsm"):
            cells, separator = _read_workbook(path, target), ""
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
    body = below_header(cells, path.name)
    # These come first, since few cells often leave their format in doubt.
    if target is not None:
        find_column(target, list(body.columns))
    require_rows(path.name, len(body), at_least)
    return parse_cells(body, path.name, separator)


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


def _read_workbook(path: Path, target: str | None) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    with pd.ExcelFile(path) as workbook:
        for sheet in workbook.book.worksheets:  # one stray cell far to the right would pad every row out to it
            check_width(path.name, (sheet.max_column or 1) - 1)
        sheets = pd.read_excel(workbook, sheet_name=None, header=None, dtype=str, na_filter=False)
    cells = sheets[_chosen_sheet(path, sheets, target)]
    if errors := cells.isna().to_numpy().sum():
        message = f"{path.name} has an error such as #DIV/0! in {errors:,} of its cells, which are read as missing"
        warnings.warn(message, TfmcertWarning, stacklevel=2)
    return cells.fillna("")


def _chosen_sheet(path: Path, sheets: dict[str, pd.DataFrame], target: str | None) -> str:
    tables = [name for name, cells in sheets.items() if min(cells.shape) > 1]
    headers = {name: list(header_of(cells.fillna(""))) for name, cells in sheets.items()} if len(sheets) > 1 else {}
    having = [name for name, header in headers.items() if target and loosely(target) in map(loosely, header)]
    having = [name for name in having if name in tables] or having
    if len(having) > 1:
        raise InputError(f"{path.name} has {target!r} on each of the sheets {having}; save the one to use on its own")
    if having or len(tables) <= 1:
        return [*having, *tables, *sheets][0]
    if target is None:
        raise InputError(f"{path.name} has tables on the sheets {tables}; choose one by its column with --target")
    columns = dict.fromkeys(column for name in tables for column in headers[name] if column)
    raise unknown(f"column of the sheets {tables}", target, columns)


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
            frame[attribute] = dates_or_strings(column, name)
        elif kind != "STRING" and (numbers := pd.to_numeric(column, errors="coerce")).count() == column.count():
            frame[attribute] = numbers.astype(float)  # Nominal numbers too, as they would be in a CSV file.
        elif isinstance(kind, list):
            frame[attribute] = column.astype("category")
    return frame


def _message(error: arff.ArffException) -> str:
    try:
        return summary(error)
    except (TypeError, ValueError):  # The library formats the message again, with the user's percent signs in it.
        return f"{type(error).__name__} at line {error.line}"
