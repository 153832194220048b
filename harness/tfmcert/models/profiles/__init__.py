"""What the contracts need to know of each package, found from an estimator's class."""

from dataclasses import replace
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from tfmcert.contracts.contract import Task
from tfmcert.contracts.known import Known, read_known
from tfmcert.contracts.profile import Profile, as_profile
from tfmcert.contracts.readers import quantiles_by_keyword
from tfmcert.contracts.subject import packages_of, parameters, predict_parameters

PACKAGES = ("tabdpt", "tabfm", "tabicl", "tabpfn")
DISTRIBUTIONS = {
    "sklearn": "scikit-learn",
    "autogluon": "autogluon.tabular",
    **{package: package for package in PACKAGES},
}
KNOWN_FAILURES = Path(__file__).with_name("known.toml")


def pinned_options(package: str) -> dict[str, str]:
    """The options, as a grid holds them, that keep a package from computing in bfloat16 on a CPU."""
    return {"tabpfn": {"inference_precision": "float32"}, "tabfm": {"dtype": "float32"}}.get(package, {})


def profile_of(estimator: Any, task: Task) -> Profile:
    """The one that it declares, or that of the package from which it inherits, or what its interface shows."""
    if (declared := getattr(estimator, "tfmcert_profile", None)) is not None:
        return as_profile(declared)
    for package in PACKAGES:
        if package in packages_of(estimator):
            return import_module(f"{__name__}.{package}").profile(task)
    return _shown(estimator, task)


def shipped_failures(estimator: Any, task: Task) -> list[Known]:
    """The known failures of the installed releases, for this estimator and those that it holds."""
    given = parameters(estimator)
    parts = [estimator, *(value for value in given.values() if hasattr(value, "fit"))]
    versions = {
        DISTRIBUTIONS[package]: metadata.version(DISTRIBUTIONS[package])
        for part in parts
        for package in packages_of(part)
        if package in DISTRIBUTIONS
    }
    classes = {kind.__name__ for part in parts for kind in type(part).__mro__}
    return [
        entry
        for entry in read_known(KNOWN_FAILURES)
        if entry.package in versions
        and entry.task in (None, task)
        and SpecifierSet(entry.versions).contains(versions[entry.package], prereleases=True)
        and (not entry.estimators or classes.intersection(entry.estimators))
        and all(Path(str(given.get(name))).match(pattern) for name, pattern in entry.parameters.items())
    ]


def _shown(estimator: Any, task: Task) -> Profile:
    """A switch named for a cache is taken for a route, and quantiles are asked for in the usual ways."""
    switches = {name: value for name, value in parameters(estimator).items() if isinstance(value, bool)}
    profile = Profile(routes={name: {name: not value} for name, value in switches.items() if "cache" in name})
    method = "predict_quantiles" if hasattr(estimator, "predict_quantiles") else "predict"
    offered = predict_parameters(estimator, method)
    keyword = next((name for name in ("quantiles", "alphas", "levels") if name in offered), None)
    if task == "classification" or keyword is None:
        return profile
    output: dict[str, Any] = {"output_type": "quantiles"} if "output_type" in offered else {}
    return replace(profile, quantiles=partial(quantiles_by_keyword, keyword=keyword, method=method, **output))
