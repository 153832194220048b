"""`check`, `init`, and the contracts in a gate."""

import subprocess
import sys
from dataclasses import make_dataclass
from pathlib import Path

import pytest
from sklearn.linear_model import Ridge

from tfmcert.grid.reading import read_grid
from tfmcert.grid.recipe import recipe_grid
from tfmcert.models.registry import BUILT_IN

RELEASE = """
from sklearn.linear_model import Ridge

FAULT = None


class Estimator(Ridge):
    def __init__(self):
        super().__init__()
        if FAULT == "prints":
            print("loading")

    def predict(self, X):
        found = super().predict(X)
        if FAULT == "refuses" and isinstance(X, list):
            raise TypeError("lists are no longer taken")
        # The first is wrong on every route alike, and only on a table of one column.
        return found + {"narrow": self.n_features_in_ == 1, "batch": len(X) == 1, "all": True}.get(FAULT, 0) / 50


class Encoding(Ridge):
    def fit(self, X, y):
        return super().fit(self.codes(X), y)

    def predict(self, X):
        return super().predict(self.codes(X))

    def codes(self, X):
        return X.assign(word=X["word"].astype("category").cat.codes)
"""
GRID = """
models = ["release:Estimator"]
datasets = ["synthetic_mi"]
method = "none"
measurements = ["contracts"]
contexts = 1
only_contracts = ["tables/plain", "tables/one-column", "queries/alone/plain", "values/lists"]
"""


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("release.py").write_text(RELEASE)
    yield __import__("release")
    del sys.modules["release"]


def test_check_begins_with_its_verdict_and_writes_a_script_for_each_finding(cli, release):
    found = cli("check release:Estimator --only queries/alone/plain --json")
    assert (found.code, found.json["passed"]) == (0, True)
    assert {"name": "queries/alone/plain", "status": "holds"}.items() <= found.json["contracts"][0].items()
    assert found.json["contracts"][0]["gap"] < 1e-9
    release.FAULT = "batch"
    found = cli("check release:Estimator --only queries/alone --scripts scripts")
    assert (found.code, found.out.splitlines()[0]) == (1, "FAILED: 1 finding.")
    assert "1. queries/alone/plain: the gap is" in found.out
    assert "same answer alone" in found.out
    (script,) = Path("scripts").iterdir()
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        exec(script.read_text(), {})
    Path("known.toml").write_text('[[known]]\ncontracts = ["queries"]\nreason = "accepted"')
    assert cli("check release:Estimator --only queries/alone/plain --known known.toml").code == 0


def test_check_cannot_tell_when_nothing_held(cli, release):
    found = cli("check release:Estimator --only tables/missing")
    assert (found.code, found.out.partition(":")[0]) == (3, "COULD NOT TELL")


def test_what_an_estimator_prints_stays_out_of_the_json(cli, release):
    release.FAULT = "prints"
    assert cli("check release:Estimator --only tables/plain --json").json["passed"]


def test_the_relations_run_on_the_users_own_table_and_quote_none_of_its_cells(cli, release):
    rows = [f"{row % 7},{'secret' if row % 3 else 'hidden'},{row % 2 == 0},{row}" for row in range(60)]
    Path("own.csv").write_text("\n".join(["size,word,flag,y", *rows]))
    found = cli("check release:Estimator --data own.csv --target y --only data")
    assert (found.code, "refuses the table" in found.out) == (3, True)
    assert "secret" not in found.out
    assert "hidden" not in found.out
    found = cli("check release:Encoding --data own.csv --target y --only data --json")
    assert (found.code, found.json["findings"]) == (1, ["data/alone"])


def test_check_finds_the_task_and_takes_a_built_in_name(cli):
    found = cli("check sklearn.naive_bayes:GaussianNB --only outputs/likeliest-class --json")
    assert (found.code, found.json["task"]) == (0, "classification")
    found = cli("check tabicl-v2 --weights miniature --task classification --only equivariance/class-order --json")
    assert (found.code, found.json["contracts"][0]["status"]) == (0, "holds")


@pytest.mark.parametrize(
    "arguments", ["tabicl-v9", "sklearn.linear_model:Ridge --only nothing", "sklearn.linear_model:Ridge --task ranking"]
)
def test_check_refuses_bad_input_in_one_line(cli, arguments):
    found = cli("check", arguments)
    assert (found.code, found.err.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("fault", "alone", "failing"),
    [
        (None, 0, []),
        ("batch", 1, ["queries/alone/plain"]),
        ("narrow", 0, ["tables/one-column"]),
        ("refuses", 0, ["values/lists"]),
        ("all", 0, ["tables/plain"]),
    ],
)
def test_a_baseline_catches_what_is_wrong_on_every_route_alike(cli, release, fault, alone, failing):
    Path("grid.toml").write_text(GRID)
    cli("run grid.toml --out before")
    cli("gate before --baseline baseline.json --update-baseline")
    release.FAULT = fault
    cli("run grid.toml --out after")
    assert cli("gate after").code == alone
    (setting,) = cli("gate after --baseline baseline.json --json").json["settings"]
    assert {check["key"] for check in setting["checks"] if not check["passed"]} == {f"contracts.{n}" for n in failing}
    if fault == "batch":
        assert cli("gate before --baseline after").code == 0  # A repair is no regression.


def test_a_new_default_removes_no_contract_and_a_removed_argument_does(cli, release, monkeypatch):
    def run(name, **defaults):
        fields = [(key, int, value) for key, value in defaults.items()]
        monkeypatch.setattr(
            release, "Estimator", make_dataclass("Estimator", fields, bases=(Ridge,), namespace=methods)
        )
        cli(f"run grid.toml --out {name}")

    methods = {"fit": lambda self, X, y: None, "predict": lambda self, X: X[:, 0]}
    Path("grid.toml").write_text(GRID.partition("only_contracts")[0] + 'only_contracts = ["tables/plain", "options/*"]')
    run("before", depth=4, width=6)
    run("retuned", depth=8, width=6)
    run("removed", depth=4)
    assert cli("gate retuned --baseline before").code == 0
    assert "options/width=3 was checked before" in cli("gate removed --baseline before").out


def test_a_script_runs_from_the_folder_that_holds_the_estimator(cli, release):
    Path("release.py").write_text(RELEASE.replace("FAULT = None", "FAULT = 'batch'"))
    release.FAULT = "batch"
    cli("check release:Estimator --only queries/alone/plain --scripts scripts")
    ran = subprocess.run([sys.executable, *Path("scripts").iterdir()], capture_output=True, text=True)
    assert "Not equal to tolerance" in ran.stderr


def test_init_writes_a_recipe_that_passes_and_keeps_what_is_there(cli, release):
    assert cli("init release:Estimator").code == 0
    assert "tfmcert compare release:Estimator" in Path(".github/workflows/tfmcert.yml").read_text()
    assert cli("run gate.toml --out run").code == cli("gate run").code == 0
    Path("gate.toml").write_text("# mine")
    assert cli("init release:Estimator").code == 2
    assert Path("gate.toml").read_text() == "# mine"
    assert cli("init release:Estimator --force").code == 0


@pytest.mark.parametrize("model", BUILT_IN)
def test_the_recipe_is_a_grid_for_every_model(model, tmp_path):
    (checkpoint := tmp_path / 'odd "name" é.ckpt').touch()
    for weights in ("pretrained", "random", str(checkpoint)):
        (tmp_path / "gate.toml").write_text(recipe_grid(model, weights), encoding="utf-8")
        settings = read_grid(tmp_path / "gate.toml")
        assert {setting.weights for setting in settings} == {weights}
        assert "certificates" in {setting.variant for setting in settings}


def test_the_manual_shows_the_recipe_as_it_is():
    assert Path(__file__).parents[2].joinpath("docs/recipe/gate.toml").read_text() == recipe_grid("tabicl-v2")
