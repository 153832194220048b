"""References on disk, since each takes seconds to fit and depends on no model."""

import hashlib
import inspect
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile

import numpy as np
from platformdirs import user_cache_path

from tfmcert.data import stream
from tfmcert.gain import reference
from tfmcert.gain.reference import Reference, SeparableMap, fit_reference
from tfmcert_controls import families, optimal
from tfmcert_controls.families import Family


def cached_reference(family: Family) -> Reference:
    """A file that is missing or damaged is fitted again, and a folder that cannot be written only costs time."""
    folder = os.path.expanduser(os.environ.get("TFMCERT_CACHE") or user_cache_path("tfmcert"))  # noqa: PTH111
    path = Path(folder, "gain", f"{_digest(family)}.npz")
    with suppress(OSError, EOFError, KeyError, TypeError, ValueError, BadZipFile):
        return _read(path)
    fitted = fit_reference(family)
    with suppress(OSError):
        _write(path, fitted)
    return fitted


def _digest(family: Family) -> str:
    """Of the family and of the code that fits it, so that no change to either can find an old bound."""
    digest = hashlib.sha256(np.append(family.covariances, family.outlier_rate).tobytes())
    for module in (reference, families, optimal, stream):
        digest.update(inspect.getsource(module).encode())
    return digest.hexdigest()


def _read(path: Path) -> Reference:
    with path.open("rb") as file:
        stored = dict(np.load(file))
    separable = SeparableMap(stored.pop("knots"), stored.pop("coefficients"))
    return Reference(separable, **{name: float(risk) for name, risk in stored.items()})


def _write(path: Path, fitted: Reference) -> None:
    risks = asdict(fitted)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        np.savez(Path(scratch, path.name), **risks.pop("separable"), **risks)
        Path(scratch, path.name).replace(path)
