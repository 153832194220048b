"""`check`, `init`, and the contracts in a gate."""

import sys
from pathlib import Path

import pytest

from tfmcert.grid.reading import read_grid
from tfmcert.grid.recipe import recipe_grid
from tfmcert.models.registry import BUILT_IN

RELEASE = """
from sklearn.linear_model import Ridge

FAULT = None


class Estimator(Ridge):
    def predict(self, X):
        found = super().predict(X)
        if FAULT == "refuses" and isinstance(X, list):
            raise TypeError("lists are no longer taken")
        # The first is wrong on every route alike, and only on a table of one column.
        return found + {"narrow": self.n_features_in_ == 1, "batch": len(X) == 1, "all": True}.get(FAULT, 0) / 50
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


def test_check_prints_the_outcomes_and_a_script(cli, release):
    found = cli("check release:Estimator --only queries --json")
    assert (found.code, found.json["passed"]) == (0, True)
    assert {"name": "queries/alone/plain", "status": "holds"}.items() <= found.json["contracts"][0].items()
    assert found.json["contracts"][0]["gap"] < 1e-9
    release.FAULT = "batch"
    found = cli("check release:Estimator --only queries/alone/plain")
    assert found.code == 1
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        exec(found.out[found.out.index("# queries") : found.out.index("family ")], {})
    statement, failure = found.out[found.out.index("Broken:") :].splitlines()[:2]
    assert "same answer alone" in statement
    assert "queries/alone/plain: the gap is" in failure
    assert "label deviations" in failure
    Path("known.toml").write_text('[[known]]\ncontracts = ["queries"]\nreason = "accepted"')
    assert cli("check release:Estimator --only queries/alone/plain --known known.toml").code == 0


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
