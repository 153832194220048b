"""Pretrained checkpoints from the Hugging Face hub, in the cache that the packages themselves use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from http import HTTPStatus
from io import StringIO
from pathlib import Path
from typing import Any

from tfmcert.errors import TfmcertError, UnavailableError, summary

WITHOUT_DOWNLOAD = "give --weights the path of a checkpoint, or use --weights miniature"


@contextmanager
def downloading(package: str) -> Iterator[None]:
    """Around a package's own way to its default checkpoint. Whatever fails there becomes one line."""
    try:
        with redirect_stdout(StringIO()):
            yield
    except TfmcertError:
        raise
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        raise failed_download(f"the default checkpoint of {package}", error) from error


def cached_first(download: Callable[..., str], *arguments: Any, **keywords: Any) -> str:
    """Call `hf_hub_download` so that a warm cache needs no network."""
    with suppress(FileNotFoundError):
        return download(*arguments, **keywords | {"local_files_only": True})
    return download(*arguments, **keywords)


def failed_download(what: str, error: BaseException) -> UnavailableError:
    """A gate, a refusal and a wrong name are told apart from a server that could not be reached."""
    from huggingface_hub.errors import GatedRepoError

    cause: BaseException | None = error
    while cause:
        response = getattr(cause, "response", None)
        status = getattr(cause, "code", None) or getattr(response, "status_code", None)
        if isinstance(cause, GatedRepoError):
            page = str(getattr(response, "url", "the hub")).partition("/resolve/")[0]
            return UnavailableError(f"{what} is behind a licence gate; accept it at {page} and set HF_TOKEN")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return UnavailableError(
                f"the download of {what} was refused (HTTP {status} {HTTPStatus(status).phrase}); accept the model's "
                f"terms on the hub and set HF_TOKEN to a key that may read it, {WITHOUT_DOWNLOAD}"
            )
        if status == HTTPStatus.NOT_FOUND and response is not None:
            return UnavailableError(
                f"could not download {what}: there is no {response.url}; correct its name there, {WITHOUT_DOWNLOAD}"
            )
        cause = cause.__cause__
    suspect = "the network" if isinstance(error, OSError) or error.__cause__ else "the network and the package's code"
    return UnavailableError(
        f"could not download {what} ({summary(error.__cause__ or error)}); check {suspect}, {WITHOUT_DOWNLOAD}"
    )


def revision(checkpoint: Path) -> str | None:
    """The hub commit of a checkpoint that lies in the hub's cache."""
    return next((path.name for path in (checkpoint, *checkpoint.parents) if path.parent.name == "snapshots"), None)
