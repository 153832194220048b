"""TabPFN's pretrained checkpoints, through the package's own licence check and into its own cache."""

import os
from pathlib import Path
from unittest import mock

from tfmcert.errors import UnavailableError
from tfmcert.models.hub import WITHOUT_DOWNLOAD, failed_download


def fetch(generation: str, role: str) -> Path:
    """The cache is the folder `TABPFN_MODEL_CACHE_DIR`, or else the package's default."""
    from huggingface_hub import constants
    from tabpfn.constants import ModelVersion
    from tabpfn.model_loading import download_model, resolve_model_path

    path: Path = resolve_model_path(None, role, generation)[0][0]
    if path.exists():
        return path
    if constants.HF_HUB_OFFLINE:  # the package's licence check would go online regardless
        raise UnavailableError(f"{path} is missing and HF_HUB_OFFLINE is set; unset it, {WITHOUT_DOWNLOAD}")
    # The package would copy the user's key into its default cache, a folder that workflows upload.
    with mock.patch.dict(os.environ, TABPFN_NO_BROWSER="1"), mock.patch("tabpfn.browser_auth.save_token"):
        errors = download_model(path, version=ModelVersion(generation), which=role, model_name=path.name)
    if errors == "ok":
        return path
    raise _explain(errors[0], generation, path.name) from errors[0]


def _explain(error: Exception, generation: str, name: str) -> UnavailableError:
    if "TABPFN_TOKEN" in str(error):
        return UnavailableError(
            f"TabPFN {generation} is behind a licence gate; accept it at https://ux.priorlabs.ai and "
            "set TABPFN_TOKEN to your API key (and HF_TOKEN, if the hub asks for a login)"
        )
    # The package calls any failure to reach the model's card a gate, and then the cause tells what it was.
    # It gives no cause only where the hub refused the file itself.
    if "HF_TOKEN" in str(error) and not error.__cause__:
        return UnavailableError(
            f"the download of {name} was refused (HTTP 401 or 403); accept the model's terms on the hub "
            f"and set HF_TOKEN to a key that may read it, {WITHOUT_DOWNLOAD}"
        )
    return failed_download(name, error)
