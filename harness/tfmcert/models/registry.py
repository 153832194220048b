"""Model names: built in, from the `tfmcert.models` entry point, or an adapter's own `module:attribute`."""

import pkgutil
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from tfmcert.errors import InputError, UnavailableError, summary, unknown
from tfmcert.models.adapter import Adapter
from tfmcert.models.mitra import Mitra
from tfmcert.models.tabdpt import TabDPT
from tfmcert.models.tabfm import TabFM
from tfmcert.models.tabicl import TabICL
from tfmcert.models.tabpfn import TabPFN
from tfmcert.provenance import UNKNOWN
from tfmcert.provenance.origins import version_of

ENTRY_POINT = "tfmcert.models"
BUILT_IN: dict[str, Adapter] = {
    "tabicl-v2": TabICL(),
    "tabpfn-v3": TabPFN("v3"),
    "tabpfn-v2.6": TabPFN("v2.6"),
    "tabfm": TabFM(),
    "tabdpt-v1.2": TabDPT("1.2"),
    "tabpfn-v2": TabPFN("v2"),
    "tabpfn-v2.5": TabPFN("v2.5"),
    "tabpfn-v3.5": TabPFN("v3.5"),
    "tabdpt-v1.3": TabDPT("1.3"),
    "mitra": Mitra(),
}
PAPER_MODELS = tuple(BUILT_IN)[:5]
REFUSED_RELEASES = {
    "tabpfn": (
        SpecifierSet(">=8.1.0.dev0", prereleases=True),
        "tabpfn before 8.1 sends telemetry, so tfmcert does not run it",
    )
}
"""For a distribution, the releases that may run at all, even behind a bare estimator, and why no other may."""


def names() -> list[str]:
    return [*BUILT_IN, *sorted(metadata.entry_points(group=ENTRY_POINT).names - BUILT_IN.keys())]


def canonical(name: str) -> str:
    """The registered spelling of `name`, which may be typed in any letter case."""
    if is_import(name):
        return name
    for known in names():
        if known.lower() == name.lower():
            return known
    raise unknown("model", name, names())


def is_import(name: str) -> bool:
    return ":" in name


def named_in(name: str) -> list[str]:
    """The module that holds an added model's adapter, which may do more than make it."""
    if is_import(name):
        return [name.partition(":")[0]]
    return [entry.module for entry in metadata.entry_points(group=ENTRY_POINT, name=name) if name not in BUILT_IN]


def imported(name: str) -> Any:
    """What `module:attribute` names. An adapter's class stands for an instance of it."""
    if str(Path.cwd()) not in sys.path:  # As for `python -m`, a repository's own modules are found.
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
        return found() if isinstance(found, type) and issubclass(found, Adapter) else found
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {name} ({summary(error)}); write it as package.module:Name") from error


def adapter_for(name: str) -> Adapter:
    name = canonical(name)
    if is_import(name):
        if not isinstance(adapter := imported(name), Adapter):
            raise InputError(f"{name} is not a tfmcert.Adapter, so it needs the method black-box")
        adapter.package = getattr(adapter, "package", name.partition(":")[0].partition(".")[0])
        return adapter
    if name in BUILT_IN:
        return BUILT_IN[name]
    entry_point = metadata.entry_points(group=ENTRY_POINT)[name]
    try:
        adapter = entry_point.load()
    except Exception as error:
        raise UnavailableError(f"{name}: could not import {entry_point.value} ({summary(error)})") from error
    if not isinstance(adapter, Adapter):
        raise UnavailableError(f"{name}: {entry_point.value} must be an instance of tfmcert.Adapter")
    return adapter


def package_version(name: str) -> str:
    """The release of the model's package that really runs, provided that it can run the model."""
    adapter = adapter_for(name)
    requirement, version = adapter.package + adapter.versions, version_of(adapter.package)
    if version is None and not is_import(name):
        raise UnavailableError(f"{name} needs {adapter.package}, which is missing; pip install '{requirement}'")
    if version not in (None, UNKNOWN) and not SpecifierSet(adapter.versions).contains(version, prereleases=True):
        raise UnavailableError(f"{name} cannot run on {adapter.package} {version}; pip install '{requirement}'")
    return version or UNKNOWN
