"""`tfmcert models`."""

from tfmcert.cli import options as o
from tfmcert.cli.terminal import print_json, print_table
from tfmcert.errors import TfmcertError


def models(as_json: o.Json = False) -> None:
    """List the models, and whether each can run here."""
    from tfmcert.models import registry
    from tfmcert.models.weights import has_miniature

    rows = []
    for name in registry.names():
        try:
            status, ready = f"{registry.adapter_for(name).package} {registry.package_version(name)}", True
        except TfmcertError as error:
            status, ready = str(error), False
        rows.append({"model": name, "miniature": has_miniature(name), "ready": ready, "status": status})
    if as_json:
        print_json({"models": rows})
    else:
        cells = [[str(row["model"]), "yes" if row["miniature"] else "no", str(row["status"])] for row in rows]
        print_table(["model", "miniature", "package"], cells, names=3)
