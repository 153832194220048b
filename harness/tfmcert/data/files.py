"""The user's CSV, TSV, ARFF, Excel or Parquet file."""

import gzip
import zipfile
import zlib
from io import StringIO
from pathlib import Path

import pandas as pd

from tfmcert.data.arff_files import ATTRIBUTE, is_arff, parse_arff
from tfmcert.data.cells import parse_cells
from tfmcert.data.features import check_width
from tfmcert.data.layout import below_header, refuse_sums
from tfmcert.errors import InputError, summary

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
