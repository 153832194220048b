"""Pretrained checkpoints from the Hugging Face hub, in the cache that the packages themselves use."""

from http import HTTPStatus
from pathlib import Path

from tfmcert.derivatives.memory import require_room_for_weights
from tfmcert.errors import UnavailableError, summary

WITHOUT_DOWNLOAD = "give --weights the path of a checkpoint, or use --weights miniature"


def fetch(repository: str, filename: str, size: int = 0) -> Path:
    """The cached file if there is one, so that a warm cache needs no network; otherwise a download.

    A file of `size` bytes that could not be loaded afterwards is not downloaded.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError

    if isinstance(cached := try_to_load_from_cache(repository, filename), str):
        return Path(cached)
    require_room_for_weights(repository, size)
    try:
        return Path(hf_hub_download(repository, filename))
    except GatedRepoError as error:
        raise UnavailableError(
            f"{repository} is behind a licence gate; accept it at https://huggingface.co/{repository} and set HF_TOKEN"
        ) from error
    except Exception as error:  # the hub client lets its HTTP library's own errors through
        raise failed_download(f"{filename} from {repository}", error) from error


def failed_download(what: str, error: BaseException) -> UnavailableError:
    """A server that answered with a refusal is told apart from one that could not be reached."""
    cause: BaseException | None = error
    while cause:
        status = getattr(cause, "code", None) or getattr(getattr(cause, "response", None), "status_code", None)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return UnavailableError(
                f"the download of {what} was refused (HTTP {status} {HTTPStatus(status).phrase}); accept the model's "
                f"terms on the hub and set HF_TOKEN to a key that may read it, {WITHOUT_DOWNLOAD}"
            )
        cause = cause.__cause__
    return UnavailableError(
        f"could not download {what} ({summary(error.__cause__ or error)}); check the network, {WITHOUT_DOWNLOAD}"
    )


def revision(checkpoint: Path) -> str | None:
    """The hub commit of a checkpoint that lies in the hub's cache."""
    return next((path.name for path in (checkpoint, *checkpoint.parents) if path.parent.name == "snapshots"), None)
