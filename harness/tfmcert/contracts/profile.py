"""What an estimator declares about itself, beyond what binds every estimator."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tfmcert.contracts.case import Choice, Variant
from tfmcert.contracts.refusals import INPUTS
from tfmcert.errors import InputError, unknown

PROMISES = (
    "label-shift",
    "label-scale",
    "feature-shift",
    "feature-scale",
    "context-order",
    "column-order",
    "class-order",
    "idle-columns",
    "constant-labels",
    "every-label",
    "half-precision",
    "own-copy",
    "scikit-learn",
)
Variants = Mapping[str, Variant | Mapping[str, Any]]
"""By name. A plain mapping stands for the constructor's options."""
Saving = tuple[Callable[[Any, Path], Any], Callable[[type, Path], Any]]
"""`save(model, path)`, which returns the file if it chose another name, and `load(estimator_class, file)`."""


@dataclass(frozen=True)
class Profile:
    """Give one to `check_contracts`, or set it as the estimator's `tfmcert_profile`. A dict of fields does too."""

    promises: Collection[str] | Variants = ()
    """The equivariances that it keeps; as a mapping, each with the options under which it does."""
    accepts: Collection[str] = ()
    """The kinds of input that it takes. To refuse one of these is broken."""
    routes: Variants = field(default_factory=dict)
    """Options that must not change the predictions, where their names do not say so."""
    options: Variants = field(default_factory=dict)
    """Options that may change them, and that the signature does not show."""
    presets: Variants = field(default_factory=dict)
    """Sets of options that select other code throughout."""
    sizes: Variants = field(default_factory=dict)
    """Tables just past each size at which the code path changes, by `Variant.size` or as `{"rows": 5000}`."""
    steady: Variant = field(default_factory=Variant)
    """Few members and a fixed precision. Its options replace only those left at the constructor's default."""
    plainest: Variant | None = None
    """One member that shuffles nothing. The ensemble must learn what this learns."""
    stable: bool = False
    """Rounding was seen to move its outputs alike on every small table, so a baseline measures that on one."""
    many_queries: int = 10_500
    reader: Callable[..., Any] | None = None
    """`reader(model, Q, **call)`, if the main output is not that of `predict` or `predict_proba`."""
    quantiles: Callable[..., Any] | None = None
    """`quantiles(model, Q, levels)`, of shape (queries, levels), if they are not asked for in a usual way."""
    arguments: Callable[[Any], dict[str, Any]] | None = None
    """The constructor's arguments of an estimator. With them it is built afresh and not copied."""
    keep_weights: Callable[[Any], AbstractContextManager[Any]] = nullcontext
    """Given the estimator, a context in which its like do not load their weights again in every fit."""
    contracts: Sequence[Choice] = ()
    """Relations of the package's own, such as one among its outputs."""
    spans_releases: bool = False
    """A variant is skipped, and not broken, where the installed release lacks one of its options."""
    exceptions: Mapping[str, Collection[str]] = field(default_factory=dict)
    """A promise listed here is kept but for the options and kinds of input that it names. Others meet no option."""
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Values to try for an argument, such as `config.depth`, instead of those that its signature suggests."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why the arguments that match a pattern are not varied."""
    wrong_weights: Variants = field(default_factory=dict)
    """Options that name weights which it must refuse."""
    large: Variants = field(default_factory=dict)
    """Tables that would take a released network many minutes on a CPU, and are tried only on request."""
    cases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Cases that are always tried, each as the names of its choices."""
    saving: Mapping[str, Saving] = field(default_factory=dict)
    """Its own ways of saving a fitted estimator, if they are not `save(path)` and `load(path)`."""

    def __post_init__(self) -> None:
        for name, value in self._spelled_out().items():
            object.__setattr__(self, name, value)
        for kind, declared, offered in (("promise", self.promises, PROMISES), ("kind of input", self.accepts, INPUTS)):
            for name in declared:
                if name not in offered:
                    raise unknown(kind, str(name), offered)
        for name in ("routes", "options", "presets", "wrong_weights", "sizes"):
            given = getattr(self, name)
            if not isinstance(given, Mapping) or not all(isinstance(v, Variant | Mapping) for v in given.values()):
                raise InputError(f"a profile's {name} are dicts by name, as in {{'mine': {{'option': 1}}}}")

    def _spelled_out(self) -> dict[str, Any]:
        """The full form of each field that was given in short: one name for a list, or a dict for a variant."""
        given = vars(self)
        full: dict[str, Any] = {name: [given[name]] for name in ("promises", "accepts") if isinstance(given[name], str)}
        full |= {name: Variant(given[name]) for name in ("steady", "plainest") if isinstance(given[name], Mapping)}
        if isinstance(self.sizes, Mapping):
            full["sizes"] = {name: _sized(size) for name, size in self.sizes.items()}
        return full

    def promised(self, promise: str) -> Variant:
        """The variant under which a promise is kept."""
        return variants(self.promises).get(promise, Variant()) if isinstance(self.promises, Mapping) else Variant()


def variants(declared: Variants) -> dict[str, Variant]:
    return {name: value if isinstance(value, Variant) else Variant(value) for name, value in declared.items()}


def as_profile(declared: Any, inherited: Profile) -> Profile:
    """A dict changes the fields that it names, so that declaring one thing drops no other's contracts."""
    if isinstance(declared, Profile):
        return declared
    if not isinstance(declared, Mapping):
        raise InputError(f"a profile is a tfmcert.Profile or a dict of its fields, not a {type(declared).__name__}")
    names = [entry.name for entry in fields(Profile)]
    for name in declared.keys() - set(names):
        raise unknown("field of a profile", str(name), names)
    return replace(inherited, **declared)


def _sized(declared: Any) -> Any:
    is_a_size = isinstance(declared, Mapping) and declared.keys() <= {"rows", "columns", "classes"}
    return Variant(size=declared) if is_a_size else declared
