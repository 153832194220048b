"""Whatever a release offered is still offered. `python tests/release/test_surface.py` prints today's surface.

A release's file keeps what that release added, less the keys that name a dependency, a layer or a parameter.
"""

import dataclasses
import inspect
import json
import os
import tempfile
from contextlib import redirect_stdout, suppress
from hashlib import sha256
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import typer.main
from sklearn.linear_model import HuberRegressor, Ridge

import tfmcert
import tfmcert_controls
from tfmcert import cli, pytest_plugin
from tfmcert.assertions import Assertions
from tfmcert_controls import strategies

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = [json.loads(path.read_text()) for path in sorted(FIXTURES.glob("surface-*.json"))]
SMALL = "tabdpt-v1.2 --data diabetes --weights miniature --rows 12 --contexts 1 --queries 1 --json"


def signature(function):
    """A positional parameter keeps its place, and every parameter its name and default."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = parameter.default
        shown = "required" if default is parameter.empty else "a function" if callable(default) else repr(default)
        where = "keyword" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else place
        yield f"{parameter.name}, {where}, {shown}"


def members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    names = {*fields, *dir(kind), *getattr(kind, "__annotations__", ())}
    return sorted(name for name in names if not name.startswith("_"))


def python():
    exported = {f"{m.__name__}.{n}": getattr(m, n) for m in (tfmcert, tfmcert_controls, strategies) for n in m.__all__}
    exported |= {f"fixture.{name}": getattr(Assertions, name) for name in members(Assertions)}
    for name, value in exported.items():
        yield name
        if isinstance(value, type) and issubclass(value, BaseException):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__)
        elif callable(value):
            yield from (f"{name}({parameter})" for parameter in signature(value))
        if isinstance(value, type) and not issubclass(value, BaseException):
            yield from (f"{name}.{member}" for member in members(value))
            for member in members(value):
                if inspect.isfunction(method := getattr(value, member, None)):
                    yield from (f"{name}.{member}({parameter})" for parameter in signature(method))
    yield f"an adapter must define {sorted(tfmcert.Adapter.__abstractmethods__)}"


def results():
    X = np.random.default_rng(0).normal(size=(14, 2))
    g = tfmcert.label_map("tabdpt-v1.2", X[:12], X[:12, 0] ** 2, X[12:], weights="miniature")
    certified = tfmcert.certify(g, g.labels, attention=True, sources=True)
    black_box = tfmcert.certify_estimator(HuberRegressor(), X[:12], X[:12, 0] ** 2, X[12:])
    checked = tfmcert.check_contracts(Ridge(), only=["tables/plain"])
    found = {
        "check_contracts": checked,
        "check_contracts.contracts": checked.contracts[0],
        "certify": certified,
        "certify.queries": certified.queries[0],
        "certify.attention": certified.attention,
        "certify.sources": certified.sources[0],
        "certificates": tfmcert.certificates(torch.as_tensor(certified.hessians), g.labels),
        "certify_estimator": black_box,
        "certify_estimator.witness": black_box.witness,
        "label_map": g,
    }
    return [f"{name}.{member}" for name, value in found.items() for member in members(type(value))]


def flags():
    group = typer.main.get_command(cli.app)
    for name, command in {"": group, **group.commands}.items():
        for place, parameter in enumerate(command.params):
            if parameter.param_type_name == "argument":
                yield f"{name} takes argument {place}"
            else:
                default = "required" if parameter.required else repr(parameter.default)
                yield from (f"{name} {flag}, {default}" for flag in parameter.opts)

    class Options(list):
        def getgroup(self, *_):
            return self

        def addoption(self, flag, choices=("",), **_):
            self.extend(f"pytest {flag} {choice}".strip() for choice in choices)

    pytest_plugin.pytest_addoption(options := Options())
    yield from options


def keys(value, path):
    yield path
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from keys(item, f"{path}.{key}")
    for item in value if isinstance(value, list) else ():
        yield from keys(item, path)


def printed(command):
    with redirect_stdout(out := StringIO()), suppress(SystemExit):
        cli.main(command.split())
    return out.getvalue()


def json_keys():
    stored = FIXTURES / "format-1"
    commands = {
        "certify exact": f"certify {SMALL} --attention --sources --first-order --beside untrained",
        "certify sketch": f"certify {SMALL} --method sketch",
        "certify black-box": "certify sklearn.linear_model:Lasso --data diabetes --method black-box --bumps --json",
        "validate": f"validate {SMALL}",
        "calibrate": "calibrate --rows 16 --json",
        "models": "models --json",
        "check": "check sklearn.linear_model:Ridge --only tables/plain --json",
        "gate": f"gate {stored / 'run'} --baseline {stored / 'baseline.json'} --json",
    }
    for name, command in commands.items():
        yield from keys(json.loads(printed(command)), name)
    with tempfile.TemporaryDirectory() as folder:
        printed(f"run {stored / 'grid.toml'} --set contexts=1 --out {folder}")
        printed(f"gate {folder} --baseline {folder}/baseline.json --update-baseline")
        for path in Path(folder).rglob("*.json"):
            document = json.loads(path.read_text())
            yield from (key for key in keys(document, document["kind"]) if "finished." not in key)


SIDE = """
from sklearn.linear_model import Ridge

class Model(Ridge):
    def predict(self, X):
        return super().predict(X) + {fault}
"""
COMPARED = """
models = ["model:Model"]
datasets = ["diabetes"]
contexts = 1
method = "none"
measurements = ["contracts"]
only_contracts = ["tables/plain", "queries/alone/plain"]
"""


def compare_keys():
    """Each finding in the lists `fixed` and `shared` is written as one in `failures` is."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TFMCERT_CACHE=f"{folder}/cache"):
        for side, fault in ("old", "0"), ("new", "(len(X) == 1)"):
            Path(folder, side).mkdir()
            Path(folder, side, "model.py").write_text(SIDE.format(fault=fault))
        Path(folder, "grid.toml").write_text(COMPARED)
        found = printed(f"compare model:Model {folder}/old {folder}/new --grid {folder}/grid.toml --json")
    return keys(json.loads(found), "compare")


def names():
    yield from (f"model {row['model']}" for row in json.loads(printed("models --json"))["models"])
    yield from (f"experiment {line.split()[0]}" for line in printed("reproduce --list").splitlines()[2:])


def miniatures():
    folder = Path(tfmcert.__file__).parent / "models" / "miniatures"
    files = (path for path in folder.rglob("*") if path.is_file())
    return [f"{path.relative_to(folder).as_posix()} {sha256(path.read_bytes()).hexdigest()}" for path in files]


PARTS = [python, results, flags, json_keys, compare_keys, names, miniatures]


@pytest.mark.parametrize("part", PARTS)
def test_nothing_released_is_gone(part):
    released = {entry for release in RELEASES for entry in release.get(part.__name__, ())}
    assert released
    assert sorted(released - set(part())) == []


def test_no_released_function_or_command_requires_more():
    def required(entries):
        return {entry for entry in entries if entry.endswith(("required", "required)"))}

    released = {entry for release in RELEASES for entry in release["python"] + release["flags"]}
    owners = {entry.partition("(")[0].partition(" ")[0] for entry in released}
    added = required([*python(), *flags()]) - released
    assert [entry for entry in added if entry.partition("(")[0].partition(" ")[0] in owners] == []


if __name__ == "__main__":
    print(json.dumps({part.__name__: sorted(set(part())) for part in PARTS}, indent=0))
