"""From a `--weights` value to a checkpoint on disk that says what it is."""

import hashlib
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch

from tfmcert.errors import InputError
from tfmcert.models import hub
from tfmcert.models.adapter import Architecture, Size
from tfmcert.models.random_copy import random_copy
from tfmcert.models.registry import PAPER_MODELS, adapter_for

MINIATURES = Path(__file__).with_name("miniatures")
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
    """Holds a random copy's folder, which is removed when this object goes."""

    @property
    def revision(self) -> str | None:
        return hub.revision(self.path)

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        for file in _files(self.path):
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
        return digest.hexdigest()


def resolve(model: str, weights: str | Path) -> Checkpoint:
    """A `Path` always means a file; a string means one unless it is a keyword."""
    keyword, _, seed = weights.lower().partition(":") if isinstance(weights, str) else ("", "", "")
    if keyword in RANDOM_RECIPES:
        if seed and not (seed.isdecimal() and int(seed) < 2**32):
            raise InputError(f"the seed in {weights!r} must be a whole number below 2^32, as in {keyword}:3")
        return _write_random_copy(model, RANDOM_RECIPES[keyword], int(seed or 0))
    if keyword == "miniature" and not seed:
        if model not in PAPER_MODELS:
            other = "untrained" if adapter_for(model).architecture else "PATH"
            raise InputError(f"{model} has no miniature; use --weights {other}, or one of {', '.join(PAPER_MODELS)}")
        return Checkpoint("miniature", "trained miniature", MINIATURES / architecture_of(model).checkpoint_name)
    if keyword == "pretrained" and not seed:
        checkpoint = Checkpoint("pretrained", "pretrained", adapter_for(model).download())
    else:
        path = Path(weights).expanduser()
        if not str(weights) or not path.exists():  # given to a package, a missing path starts a download
            keywords = ", ".join(["pretrained", "miniature", *(f"{name}[:SEED]" for name in RANDOM_RECIPES)])
            raise InputError(f"no checkpoint at {str(weights)!r}; give an existing path or one of {keywords}")
        checkpoint = Checkpoint("file", f"file {path.absolute().name}", path.absolute())
    _refuse_pickled_code(checkpoint.path)
    return checkpoint


def is_keyword(weights: str) -> bool:
    return weights.lower() in ("pretrained", "miniature") or weights.lower().partition(":")[0] in RANDOM_RECIPES


def architecture_of(model: str) -> Architecture:
    if architecture := adapter_for(model).architecture:
        return architecture
    raise InputError(f"the adapter of {model} cannot build a network; give the path of a checkpoint")


def _write_random_copy(model: str, recipe: RandomRecipe, seed: int) -> Checkpoint:
    architecture = architecture_of(model)
    if recipe.size not in architecture.sizes:
        raise InputError(f"the adapter of {model} defines no {recipe.size} size")
    scratch = tempfile.TemporaryDirectory(prefix="tfmcert-")
    path = Path(scratch.name) / architecture.checkpoint_name
    architecture.save(random_copy(architecture, recipe.size, seed, unit_gains=recipe.unit_gains), recipe.size, path)
    return Checkpoint("random", f"{recipe.description}, seed {seed}", path, scratch)


def _files(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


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
