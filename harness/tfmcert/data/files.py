"""The user's CSV, TSV, Excel or Parquet file."""

import gzip
import warnings
import zipfile
import zlib
from io import StringIO
from pathlib import Path

import pandas as pd

from tfmcert.data.cells import parse_cells
from tfmcert.data.features import check_width
from tfmcert.errors import InputError, TfmcertWarning, summary

MAX_BYTES = 256 * 2**20
"""Of a file, and of what a gzipped file or a workbook unpacks to."""
MAX_CELLS = 50_000_000
SAMPLE_LINES = 40
TOTAL = "(grand )?totals?:?|sum:?|mean:?|average:?"


def read_file(path: Path) -> pd.DataFrame:
    suffix = path.suffix.lower()
    try:
        _check_size(path, path.stat().st_size)
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path)
        cells, separator = (_read_workbook(path), "") if suffix in (".xlsx", ".xlsm") else _read_delimited(path)
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text; save it as CSV UTF-8, .xlsx or Parquet") from error
    except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path.name} ({summary(error)})") from error
    return parse_cells(_below_header(cells, path.name), path.name, separator)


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
        sheets = workbook.parse(None, header=None, dtype=str, na_filter=False)
    tables = {name: cells for name, cells in sheets.items() if min(cells.shape) > 1}
    if len(tables) > 1:
        raise InputError(f"{path.name} has tables on the sheets {list(tables)}; save the one to use on its own")
    return next(iter(tables.values()), pd.DataFrame(dtype=str))


def _read_delimited(path: Path) -> tuple[pd.DataFrame, str]:
    import clevercsv

    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as stream:
        text = stream.read(MAX_BYTES + 1)
    _check_size(path, len(text))
    if "\0" in text:
        raise InputError(f"{path.name} holds NUL characters, so it is not plain text; save it as CSV UTF-8")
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


def _below_header(cells: pd.DataFrame, name: str) -> pd.DataFrame:
    """Drop blank rows and columns and any title, and name the columns. The index keeps the line numbers."""
    cells = cells.apply(lambda column: column.str.normalize("NFKC").str.strip()).set_axis(range(1, len(cells) + 1))
    cells = cells.loc[(cells != "").any(axis=1), (cells != "").any()]
    filled = (cells != "").sum(axis=1)
    if filled.empty or filled.max() < 2:
        raise InputError(f"{name} needs a target column and at least one feature")
    header_line = (filled >= max(2, filled.median() - 1)).idxmax()
    header, body = cells.loc[header_line], cells.loc[header_line + 1 :]
    named = header != ""
    numbered = list(header[named]) == [str(number) for number in range(named.sum())]
    if header[named].str.fullmatch(r"[-+.,\deE]*\d").all() and not numbered:
        raise InputError(f"line {header_line} of {name} holds numbers where the column names should be; add a header")
    nameless = ~named & (body != "").any()
    if nameless.iloc[1:].any():
        line = (body.loc[:, nameless].iloc[:, -1] != "").idxmax()
        raise InputError(f"line {line} of {name} has a value under no column name; check the header and the separator")
    if len(body) and (totals := body.iloc[-1][body.iloc[-1].str.fullmatch(TOTAL, case=False)]).size:
        word = totals.iloc[0]
        if (body[totals.index[0]] == word).sum() == 1:
            raise InputError(f"line {body.index[-1]} of {name} is a {word!r} row and not an observation; remove it")
    if title := [str(line) for line in cells.index if line < header_line]:
        warnings.warn(f"line {', '.join(title)} of {name} is taken as a title and left out", TfmcertWarning, 2)
    if nameless.any():
        warnings.warn(f"the unnamed first column of {name} is taken as row names and left out", TfmcertWarning, 2)
    return body.loc[:, named].set_axis(list(header[named]), axis=1)
