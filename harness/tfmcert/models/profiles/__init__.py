"""What the contracts need to know of each package, found from an estimator's class."""

from dataclasses import replace
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from tfmcert.contracts.known import Known, read_known
from tfmcert.contracts.profile import Profile, as_profile
from tfmcert.errors import InputError, summary
from tfmcert.estimator import Task, parameters
from tfmcert.models.refits import adapter_of

PACKAGES = ("tabdpt", "tabfm", "tabicl", "tabpfn")
DISTRIBUTIONS = {"sklearn": "scikit-learn", "autogluon": "autogluon.tabular"}
KNOWN_FAILURES = Path(__file__).with_name("known.toml")


def profile_of(estimator: Any, task: Task, declared: Any = None) -> Profile:
    """That of the package's estimator from which it inherits, with what it and the caller declare."""
    profile = Profile()
    if (adapter := adapter_of(estimator)) and adapter.package in PACKAGES:
        profile = replace(import_module(f"{__name__}.{adapter.package}").profile(estimator, task), spans_releases=True)
    for changes in (getattr(estimator, "tfmcert_profile", None), declared):
        profile = profile if changes is None else as_profile(changes, profile)
    return profile


def shipped_failures(estimator: Any, task: Task) -> list[Known]:
    return applying(read_known(KNOWN_FAILURES), estimator, task)


def applying(entries: list[Known], estimator: Any, task: Task) -> list[Known]:
    """Those about the installed releases, for this estimator and those that it holds."""
    given = parameters(estimator)
    parts = [estimator, *(value for value in given.values() if hasattr(value, "fit"))]
    modules = {kind.__module__.partition(".")[0] for part in parts for kind in type(part).__mro__}
    classes = {kind.__name__ for part in parts for kind in type(part).__mro__}
    return [
        entry
        for entry in entries
        if (entry.package is None or (_provides(entry.package, modules) and _is_installed(entry)))
        and entry.task in (None, task)
        and (not entry.estimators or classes.intersection(entry.estimators))
        and all(Path(str(given.get(name))).match(pattern) for name, pattern in entry.parameters.items())
    ]


def _provides(package: str, modules: set[str]) -> bool:
    """Whether one of these top-level modules comes from the distribution, whose name need not be theirs."""
    names = [DISTRIBUTIONS.get(module, module) for module in modules]
    if package not in (*PACKAGES, *DISTRIBUTIONS.values()):  # Reading every distribution's files takes a while.
        owners = metadata.packages_distributions()
        names += [owner for module in modules for owner in owners.get(module, ())]
    return canonicalize_name(package) in map(canonicalize_name, names)


def _is_installed(entry: Known) -> bool:
    try:
        versions = SpecifierSet(entry.versions)
        return not versions or versions.contains(metadata.version(entry.package or ""), prereleases=True)
    except (InvalidSpecifier, metadata.PackageNotFoundError) as error:
        raise InputError(f"known failures: cannot check the versions of {entry.package} ({summary(error)})") from error
