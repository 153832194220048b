"""From the models, weights and tables that a user types to what a setting stores."""

from pathlib import Path
from typing import Any

from tfmcert.data.sources import is_named, known_name
from tfmcert.errors import unknown
from tfmcert.models import registry
from tfmcert.models.weights import is_keyword
from tfmcert.runs.settings import CONTROLLED
from tfmcert_controls.wirings import WIRINGS


def model_name(given: str) -> str:
    if ":" in given:
        return given
    if not given.lower().startswith(CONTROLLED):
        return registry.canonical(given)
    if given.lower().removeprefix(CONTROLLED) not in WIRINGS:
        raise unknown("model", given, [CONTROLLED + wiring for wiring in WIRINGS])
    return given.lower()


def weights_from(given: str, folder: Path) -> str:
    return given.lower() if is_keyword(given) else str((folder / Path(given).expanduser()).absolute())


def table_fields(given: str, target: str | None, folder: Path, name: str | None = None) -> dict[str, Any]:
    path = folder / Path(given).expanduser()
    if is_named(given) or not (path.is_file() or path.suffix):
        table = known_name(given)
        return {"data": table, "target": target, "label": name or table}
    return {"data": str(path.absolute()), "target": target, "label": name or path.name}
