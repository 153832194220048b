"""What a setting's `model` names: an adapted model with its weights, a controlled one, or any `module:attribute`."""

import hashlib
import inspect
import pkgutil
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

from tfmcert.black_box.refitting import is_classifier, private_copy
from tfmcert.errors import InputError, summary
from tfmcert.models.model import Model
from tfmcert.runs.records import Weights
from tfmcert.runs.settings import CONTROLLED

ALWAYS_RECORDED = ("tfmcert", "torch", "numpy", "scikit-learn")


class Imported:
    """An estimator, its class, or a function that makes one."""

    def __init__(self, name: str) -> None:
        if str(Path.cwd()) not in sys.path:  # as for `python -m`, so that a repository's own modules are found
            sys.path.append(str(Path.cwd()))
        try:
            self.estimator = pkgutil.resolve_name(name)
        except Exception as error:
            raise InputError(f"cannot import {name} ({summary(error)}); write it as package.module:Name") from error
        made = private_copy(self.estimator)
        self.modules = [_top_level(name.partition(":")[0]), _top_level(type(made).__module__)]
        self.is_classifier = is_classifier(made)


@dataclass(frozen=True)
class Controlled:
    """A small transformer that is trained anew for each context."""

    wiring: str


Subject = Model | Imported | Controlled


def load_subject(model: str, weights: str, device: str) -> Subject:
    if model.startswith(CONTROLLED):
        return Controlled(model.removeprefix(CONTROLLED))
    return Imported(model) if ":" in model else Model(model, weights, device)


def weights_of(subject: Subject) -> Weights:
    if isinstance(subject, Imported):
        return Weights(kind="none", description="no checkpoint")
    if isinstance(subject, Controlled):
        return Weights(kind="trained", description="trained from scratch in the run")
    checkpoint = subject.checkpoint
    return Weights(
        kind=checkpoint.kind,
        description=checkpoint.description,
        sha256=checkpoint.sha256,
        revision=checkpoint.revision,
    )


def packages_of(subject: Subject) -> dict[str, str]:
    if isinstance(subject, Imported):
        modules = subject.modules
        own = [name for module in modules for name in _distributions().get(module, [])]
    elif isinstance(subject, Controlled):
        own, modules = [], ["tfmcert_controls"]
    else:
        own = [subject.adapter.package]
        modules = [subject.adapter.package.replace("-", "_"), _top_level(type(subject.adapter).__module__)]
    versions = {name: metadata.version(name) for name in (*ALWAYS_RECORDED, *own)}
    # In a maintainer's checkout the code changes while the version does not.
    sources = {f"{module} source": _source_digest(module) for module in modules if module not in ("sklearn", "tfmcert")}
    return versions | {name: digest for name, digest in sources.items() if digest}


def _top_level(module: str) -> str:
    return module.partition(".")[0]


@lru_cache(maxsize=1)
def _distributions() -> Any:
    return metadata.packages_distributions()


def _source_digest(top_level: str) -> str | None:
    with suppress(ImportError, TypeError):
        origin = Path(inspect.getfile(pkgutil.resolve_name(top_level)))
        digest = hashlib.sha256()
        for file in sorted(origin.parent.rglob("*.py")) if origin.name == "__init__.py" else [origin]:
            digest.update(file.read_bytes())
        return digest.hexdigest()[:12]
    return None


def platform_of(device: str) -> str:
    import torch

    chip = torch.cuda.get_device_name(device) if device.startswith("cuda") else torch.backends.cpu.get_cpu_capability()
    return f"{platform.system()} {platform.machine()} {chip}, Python {'.'.join(platform.python_version_tuple()[:2])}"
