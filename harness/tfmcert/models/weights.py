"""From a `--weights` value to a checkpoint on disk that says what it is."""

import hashlib
import os
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file

from tfmcert.derivatives.memory import require_room_for_weights
from tfmcert.errors import InputError
from tfmcert.estimator import Task
from tfmcert.models import hub
from tfmcert.models.adapter import Architecture, Size
from tfmcert.models.calls import files_of
from tfmcert.models.random_copy import random_copy
from tfmcert.models.registry import BUILT_IN, adapter_for
from tfmcert.models.tabpfn_architecture import TabPFNArchitecture

MINIATURES = Path(__file__).with_name("miniatures")
RELEASED_PRESETS = "miniature-released-presets"
KEYWORDS = ("pretrained", "miniature", RELEASED_PRESETS)
Kind = Literal["pretrained", "miniature", "random", "file"]


@dataclass(frozen=True)
class RandomRecipe:
    size: Size
    unit_gains: bool
    description: str


RANDOM_RECIPES = {
    "random": RandomRecipe("released", False, "random copy at released size"),
    "random-unit-gain": RandomRecipe("released", True, "random copy at released size with unit gains"),
    "random-shallow": RandomRecipe("shallow", False, "random copy at released widths, one block per stage"),
    "random-miniature": RandomRecipe("miniature", False, "random copy at miniature size"),
    "untrained": RandomRecipe("miniature", True, "random copy at miniature size with unit gains"),
}


@dataclass(frozen=True)
class Checkpoint:
    kind: Kind
    description: str
    path: Path
    _scratch: tempfile.TemporaryDirectory[str] | None = field(default=None, repr=False)
    """Holds the folder of a checkpoint written for this run, which is removed when this object goes."""

    @property
    def revision(self) -> str | None:
        return hub.revision(self.path)

    @property
    def is_temporary(self) -> bool:
        return self._scratch is not None

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for file in files_of(self.path):
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
        return digest.hexdigest()

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor in the checkpoint, by its name there."""
        if self.path.is_dir() or self.path.suffix == ".safetensors":
            files = [file for file in files_of(self.path) if file.suffix == ".safetensors"]
            return {name: tensor for file in files for name, tensor in load_file(file).items()}
        stored = torch.load(self.path, map_location="cpu", weights_only=True)
        state = stored.get("state_dict", stored) if isinstance(stored, dict) else {"tensor": stored}
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def resolve(model: str, weights: str | Path, task: Task = "regression", device: str = "cpu") -> Checkpoint:
    """A `Path` always means a file; a string means one unless it is a keyword."""
    keyword, _, seed = weights.lower().partition(":") if isinstance(weights, str) else ("", "", "")
    if keyword in RANDOM_RECIPES:
        if seed and not (seed.isdecimal() and int(seed) < 2**32):
            raise InputError(f"the seed in {weights!r} must be a whole number below 2^32, as in {keyword}:3")
        return _write_random_copy(model, task, RANDOM_RECIPES[keyword], int(seed or 0), device)
    if keyword in ("miniature", RELEASED_PRESETS) and not seed:
        return _miniature(model, task, released_presets=keyword == RELEASED_PRESETS)
    if keyword == "pretrained" and not seed:
        checkpoint = Checkpoint("pretrained", "pretrained", adapter_for(model).configured(task, {}).download())
    else:
        path = Path(os.path.expanduser(weights))  # noqa: PTH111, since pathlib raises for an unknown user
        if not str(weights) or not path.exists():  # given to a package, a missing path starts a download
            keywords = ", ".join([*KEYWORDS, *(f"{name}[:SEED]" for name in RANDOM_RECIPES)])
            raise InputError(f"no checkpoint at {str(weights)!r}; give an existing path or one of {keywords}")
        checkpoint = Checkpoint("file", f"file {path.absolute().name}", path.absolute())
    _require_room(model, size_of(checkpoint.path), device)
    _refuse_pickled_code(checkpoint.path)
    return checkpoint


def is_keyword(weights: str) -> bool:
    return weights.lower() in KEYWORDS or weights.lower().partition(":")[0] in RANDOM_RECIPES


def architecture_of(model: str, task: Task = "regression") -> Architecture:
    if architecture := adapter_for(model).configured(task, {}).architecture:
        return architecture
    raise InputError(f"the adapter of {model} cannot build a network; give the path of a checkpoint")


def miniature_path(model: str, task: Task = "regression") -> Path:
    """Where the model's miniature lies, if it has one."""
    architecture = architecture_of(model, task)
    folder = "" if task == "regression" or architecture.serves_both_tasks else "classifiers"
    return MINIATURES / folder / architecture.checkpoint_name


def has_miniature(model: str, task: Task = "regression") -> bool:
    try:
        return model in BUILT_IN and miniature_path(model, task).exists()
    except InputError:  # the adapter has no such task, or cannot build a network
        return False


def _miniature(model: str, task: Task, *, released_presets: bool) -> Checkpoint:
    if not has_miniature(model, task):
        other = "untrained" if adapter_for(model).configured(task, {}).architecture else "PATH"
        having = ", ".join(name for name in BUILT_IN if has_miniature(name, task))
        raise InputError(f"{model} has no miniature; use --weights {other}, or one of {having}")
    architecture, shipped = architecture_of(model, task), miniature_path(model, task)
    # The other packages keep their preprocessing in code, so their miniatures always run under it.
    if not (released_presets and isinstance(architecture, TabPFNArchitecture)):
        return Checkpoint("miniature", "trained miniature", shipped)
    scratch = tempfile.TemporaryDirectory(prefix="tfmcert-")
    architecture.with_released_presets(shipped, path := Path(scratch.name) / shipped.name)
    return Checkpoint("miniature", "trained miniature under the released presets", path, scratch)


def _write_random_copy(model: str, task: Task, recipe: RandomRecipe, seed: int, device: str) -> Checkpoint:
    architecture = architecture_of(model, task)
    if recipe.size not in architecture.sizes:
        raise InputError(f"the adapter of {model} defines no {recipe.size} size")
    _require_room(model, architecture.released_bytes if recipe.size == "released" else 0, device)
    scratch = tempfile.TemporaryDirectory(prefix="tfmcert-")
    path = Path(scratch.name) / architecture.checkpoint_name
    architecture.save(random_copy(architecture, recipe.size, seed, unit_gains=recipe.unit_gains), recipe.size, path)
    _require_room(model, size_of(path), device)
    return Checkpoint("random", f"{recipe.description}, seed {seed}", path, scratch)


def _require_room(model: str, size: int, device: str) -> None:
    """Weights are read into the host's memory first, and then moved to the device."""
    require_room_for_weights(model, size)
    if device != "cpu":
        require_room_for_weights(f"{model} on {device}", size, device)


def size_of(checkpoint: Path) -> int:
    return sum(file.stat().st_size for file in files_of(checkpoint))


def _refuse_pickled_code(path: Path) -> None:
    """TabPFN leaves `weights_only` to torch, and an environment variable can switch that off."""
    if path.is_dir() or path.suffix == ".safetensors":
        return
    try:
        torch.load(path, map_location="meta", weights_only=True)
    except Exception as error:  # a damaged file fails anywhere in the unpickler
        raise InputError(
            f"{path} is not a torch checkpoint of tensors and plain values; if it holds pickled objects, "
            "which could run code, save it again without them"
        ) from error
