"""Failures that are expected, each with its reason."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tfmcert.contracts.case import Outcome
from tfmcert.errors import InputError, summary
from tfmcert.estimator import Task


class Known(BaseModel):
    """One `[[known]]` table of a file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    contracts: tuple[str, ...] = Field(min_length=1)
    reason: str = Field(min_length=1)
    at_most: float | None = Field(default=None, gt=0)
    """If given, a larger gap or a crash is another fault, and is not excused."""
    kind: str | None = None
    """If given, only a failure of this kind is excused: an exception's class, `not finite`, `ignored` and so on."""
    place: str = ""
    """If given, only a crash in a function or a file of this name is excused."""
    task: Task | None = None
    package: str | None = None
    versions: str = ""
    estimators: tuple[str, ...] = ()
    """Class names, where the entry is not about the whole package."""
    parameters: dict[str, str] = {}
    """Globs that the estimator's parameters must match. Of a path, only the file's name counts."""
    sometimes: bool = False
    """It fails only with some weights or presets, so holding does not make the entry stale."""

    def excuses(self, outcome: Outcome) -> bool:
        """Whether a failure that one of its patterns covers is no worse than was recorded."""
        small = self.at_most is None or (outcome.gap is not None and outcome.gap <= self.at_most)
        return small and self.kind in (None, outcome.kind) and self.place in outcome.place


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    known: tuple[Known, ...] = ()


KnownFailures = Mapping[str, str] | str | Path | Sequence[Known]
"""Reasons by contract name or pattern, or the path of a file."""


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a name, a glob, or the first parts of a name."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for pattern in patterns)


def read_known(given: KnownFailures) -> list[Known]:
    try:
        if isinstance(given, Mapping):
            return [Known(contracts=(pattern,), reason=reason) for pattern, reason in given.items()]
        if isinstance(given, str | Path):
            return list(_File(**tomllib.loads(Path(given).read_text(encoding="utf-8"))).known)
        return [Known.model_validate(entry) for entry in given]
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "an entry"
        raise InputError(f"known failures, {where}: {first['msg']}; each has contracts and a reason") from error
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the known failures in {given} ({summary(error)})") from error
