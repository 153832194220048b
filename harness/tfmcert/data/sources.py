"""From a `--data` value to a table."""

import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from tfmcert.data.files import read_file
from tfmcert.data.synthetic import MULTI_INDEX, clusters, gaussian_process
from tfmcert.data.table import RawTable, Table, Task, split_raw, split_target
from tfmcert.errors import InputError, TfmcertWarning, UnavailableError, summary, unknown
from tfmcert_controls.gaussian_process import NOISES

DEADLINE_SECONDS = 300.0
UNKNOWN_DATASET = 111
OPENML_IDS = {
    "kin8nm": 189,
    "pol": 201,
    "superconduct": 43174,
    "ailerons": 296,
    "abalone": 44956,
    "concrete": 44959,
    "house_16H": 574,
}
PAPER_TABLES = ("synthetic_mi", "kin8nm", "pol", "superconduct")


def _diabetes() -> pd.DataFrame:
    from sklearn.datasets import load_diabetes

    return load_diabetes(as_frame=True, scaled=False).frame


def _bundled_classes(name: str) -> pd.DataFrame:
    from sklearn import datasets

    bundle = getattr(datasets, f"load_{name}")(as_frame=True)
    return bundle.frame.assign(target=bundle.target_names[bundle.target])


CLASS_TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "synthetic_classes": partial(clusters, 3),
    "synthetic_classes_12": partial(clusters, 12),
    **{name: partial(_bundled_classes, name) for name in ("iris", "wine", "breast_cancer", "digits")},
}
EMBEDDED: dict[str, Callable[[], pd.DataFrame]] = {
    "diabetes": _diabetes,
    **{name: task.table for name, task in MULTI_INDEX.items()},
    **{name: partial(gaussian_process, name) for name in NOISES},
    **CLASS_TABLES,
}


def load_table(source: str | Path, target: str | None = None, *, classes: bool = False) -> Table:
    """A table by name, by OpenML id (`189` or `openml:189`), or from a file.

    The folder that `TFMCERT_DATA` names is searched for `<name>.csv.gz` before OpenML is asked.
    """
    name, frame, default_target = _find(source, target)
    return split_target(name, frame, target or default_target, classes=classes)


def load_raw_table(
    source: str | Path, target: str | None = None, task: Task | None = None, *, at_least: int = 20
) -> RawTable:
    """The same table with its names, strings, categories, flags, dates and gaps intact. Warnings become its notes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TfmcertWarning)
        name, frame, default_target = _find(source, target, at_least)
        table = split_raw(name, frame, target or default_target, task, at_least)
    return replace(table, notes=tuple(str(one.message) for one in caught if one.category is TfmcertWarning))


def _find(source: str | Path, target: str | None, at_least: int = 0) -> tuple[str, pd.DataFrame, str | None]:
    name = canonical(source) if isinstance(source, str) else ""
    path = _expanded(source)
    # A name as common as `wine` may well be that of the user's own table, which then comes first.
    if name in EMBEDDED and not (name in CLASS_TABLES and (_is_file(path) or _local_copy(name))):
        return name, EMBEDDED[name](), None
    if name not in OPENML_IDS and _is_file(path):
        return path.name, read_file(path, target, at_least), None
    if name and (copy := _local_copy(name)):
        return name, read_file(copy), None
    if name in OPENML_IDS or name.startswith("openml:"):
        return name, *fetch_openml(OPENML_IDS.get(name) or int(name.removeprefix("openml:")), name)
    if not name or path.suffix or len(path.parts) > 1:
        raise InputError(f"no such file: {source}")
    raise unknown("table", name, [*EMBEDDED, *OPENML_IDS])


def _local_copy(name: str) -> Path | None:
    folder = os.environ.get("TFMCERT_DATA")
    copy = _expanded(folder or "") / f"{name.removeprefix('openml:')}.csv.gz"
    return copy if folder and _is_file(copy) else None


def _expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - `Path.expanduser` raises for an unknown user.


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - `Path.is_file` raises for a name that is too long.


def known_name(source: str) -> str:
    """The canonical name of a table that is not given as a file."""
    if not (is_named(source) or _local_copy(source)):
        raise unknown("table", source, [*EMBEDDED, *OPENML_IDS])
    return canonical(source)


def canonical(source: str) -> str:
    """One spelling for each named table, whatever its letter case and whether it was given by id."""
    number = source.lower().removeprefix("openml:")
    if number.isdecimal():
        return next((name for name, known in OPENML_IDS.items() if known == int(number)), f"openml:{int(number)}")
    if number != source.lower():
        raise InputError(f"an OpenML id is a number, as in openml:189, not {source!r}")
    return next((name for name in (*EMBEDDED, *OPENML_IDS) if name.lower() == source.lower()), source)


def is_named(source: str) -> bool:
    name = canonical(source)
    return name in EMBEDDED or name in OPENML_IDS or name.startswith("openml:")


def fetch_openml(dataset_id: int, name: str) -> tuple[pd.DataFrame, str | None]:
    """Through OpenML's own client and cache: the table without its row id and ignored columns, and its target."""
    offline = f"set TFMCERT_DATA to a folder that holds {name.removeprefix('openml:')}.csv.gz"
    try:
        import openml
    except ImportError as error:
        raise UnavailableError(f"{name} comes from OpenML; pip install openml, or {offline}") from error

    result: Future[tuple[pd.DataFrame, str | None]] = Future()

    def fetch() -> None:
        try:
            dataset = openml.datasets.get_dataset(dataset_id, download_data=True)
            result.set_result((dataset.get_data()[0], dataset.default_target_attribute))
        except Exception as error:
            result.set_exception(error)

    # The client's requests have no timeout, so it runs in a thread that can be left behind.
    threading.Thread(target=fetch, daemon=True).start()
    try:
        return result.result(DEADLINE_SECONDS)
    except Exception as error:
        if isinstance(error, openml.exceptions.OpenMLServerException) and error.code == UNKNOWN_DATASET:
            raise InputError(f"OpenML has no dataset with id {dataset_id}") from error
        raise UnavailableError(
            f"could not fetch {name} from OpenML ({summary(error)}); check the network, or {offline}"
        ) from error
