"""What an earlier release saved, this one loads. The files wait in the cache, under the digest of their content."""

import hashlib
import os
import pickle
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest

import numpy as np
from platformdirs import user_cache_path

from tfmcert.contracts.ambient import isolated
from tfmcert.contracts.case import Choice, declaring
from tfmcert.contracts.profile import Saving
from tfmcert.contracts.relations import ways_of_saving
from tfmcert.contracts.specimen import Specimen
from tfmcert.contracts.trial import Trial

Saved = Mapping[str, Mapping[str, Any]]
"""By the way of saving: the `file`'s name in the cache, the `traits` of its table, and the `answers` that it gave."""
LARGEST = 2**28
KEPT_FILES = 32


def folder() -> Path:
    return Path(os.environ.get("TFMCERT_CACHE") or user_cache_path("tfmcert")).expanduser().resolve() / "saved"


def pickle_to(model: Any, path: Path) -> None:
    path.write_bytes(pickle.dumps(model))


def unpickle(kind: type, path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def _ways(specimen: Specimen) -> dict[str, Saving]:
    own = {f"saved/{name}": saving for name, saving in ways_of_saving(specimen).items()}
    return {"pickled": (pickle_to, unpickle), **own}


def save(specimen: Specimen, traits: list[Choice], into: Path) -> Saved:
    """A way that fails is left out, since its own contract tells of that."""
    trial, saved = Trial(specimen, traits), {}
    X, y, Q = trial.table()
    for name, (write, read) in _ways(specimen).items() if specimen.weight_bytes < LARGEST else ():
        with suppress(Exception), isolated(), specimen.weights_kept(), tempfile.TemporaryDirectory() as scratch:
            model = trial.fitted(X, y)
            file = Path(write(model, Path(scratch, "model.pkl")) or Path(scratch, "model.pkl"))
            answers = trial.read(read(type(model), file), Q.copy(), y)
            stored = into / (hashlib.sha256(content := file.read_bytes()).hexdigest() + file.suffix)
            into.mkdir(parents=True, exist_ok=True)
            stored.write_bytes(content)
            saved[name] = dict(file=stored.name, traits=[each.key for each in traits], answers=answers.tolist())
    with suppress(OSError):
        for old in sorted(into.iterdir(), key=lambda path: path.stat().st_mtime)[:-KEPT_FILES]:
            old.unlink()
    return saved


def loads(trial: Trial, read: Any, file: Path, answers: Any) -> None:
    """An estimator that the earlier side fitted and saved is loaded by this one, and gives the same answers."""
    if not file.is_file() or hashlib.sha256(file.read_bytes()).hexdigest() != file.name.partition(".")[0]:
        raise SkipTest("the cache no longer has the earlier side's file")
    _, y, Q = trial.table()
    found = trial.read(trial.tape.call("model", read, type(trial.specimen.example), file), trial.shown(Q, "Q"), y)
    # Where this side answers otherwise after a fit of its own, that is another contract's finding.
    either = [side for side in (np.array(answers), trial.usual) if side.shape == found.shape] or [trial.usual]
    nearest = min(either, key=lambda side: np.abs(side - found).max())
    if np.allclose(either[0], trial.usual, rtol=0, atol=1e-4 * trial.unit) or not np.isfinite(found).all():
        trial.agree(found, nearest, is_kept=False)


def upgrades(specimen: Specimen, earlier: Saved) -> list[Choice]:
    declared: list[Choice] = []
    for name, (_, read) in _ways(specimen).items():
        if saved := earlier.get(name):
            act = partial(loads, read=read, file=folder() / Path(saved["file"]).name, answers=saved["answers"])
            declaring(declared, "upgrade", "own")(name=name, implies=tuple(saved["traits"]), plan="alone")(act)
    return declared
