"""Model names, built in and from the `tfmcert.models` entry point."""

from importlib import metadata

from packaging.specifiers import SpecifierSet

from tfmcert.errors import UnavailableError, summary, unknown
from tfmcert.models.adapter import Adapter
from tfmcert.models.tabdpt import TabDPT
from tfmcert.models.tabfm import TabFM
from tfmcert.models.tabicl import TabICL
from tfmcert.models.tabpfn import TabPFN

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
}
PAPER_MODELS = tuple(BUILT_IN)[:5]


def names() -> list[str]:
    return [*BUILT_IN, *sorted(metadata.entry_points(group=ENTRY_POINT).names - BUILT_IN.keys())]


def canonical(name: str) -> str:
    """The registered spelling of `name`, which may be typed in any letter case."""
    for known in names():
        if known.lower() == name.lower():
            return known
    raise unknown("model", name, names())


def adapter_for(name: str) -> Adapter:
    name = canonical(name)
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
    """The installed release of the model's package, provided that it can run the model."""
    adapter = adapter_for(name)
    requirement = adapter.package + adapter.versions
    try:
        version = metadata.version(adapter.package)
    except metadata.PackageNotFoundError:
        raise UnavailableError(
            f"{name} needs {adapter.package}, which is missing; pip install '{requirement}'"
        ) from None
    if not SpecifierSet(adapter.versions).contains(version, prereleases=True):
        raise UnavailableError(f"{name} cannot run on {adapter.package} {version}; pip install '{requirement}'")
    return version
