"""Tables from OpenML, through its own client and cache."""

import threading
from concurrent.futures import Future

import pandas as pd

from tfmcert.errors import InputError, UnavailableError, summary

DEADLINE_SECONDS = 300.0
UNKNOWN_DATASET = 111


def fetch_openml(dataset_id: int, name: str) -> tuple[pd.DataFrame, str | None]:
    """The table, without its row id and ignored columns, and the name of its default target."""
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
