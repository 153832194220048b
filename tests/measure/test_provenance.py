"""A record names the code that really ran, however it got onto the import path."""

import json
import subprocess
import sys
from importlib import invalidate_caches
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import BayesianRidge

from tfmcert.assertions import Assertions
from tfmcert.provenance import UNKNOWN, code, origins
from tfmcert.provenance.machine import watching_precision

SMOOTHER = (Path(__file__).parents[2] / "docs/recipe/smoother_adapter.py").read_text()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files onto the import path, and forgets what was known of them, as a new process would."""
    monkeypatch.syspath_prepend(root := tmp_path / "project" / "src")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(files):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        for name in [name for name in sys.modules if name.startswith("acme")]:
            del sys.modules[name]
        monkeypatch.setattr(code, "_FIRST_SEEN", {})
        for forget in (invalidate_caches, code._facts.cache_clear, origins._installer.cache_clear):
            forget()
        return root

    yield write
    write({})


def installed(name, version, module, requires=""):
    info = f"{name.replace('-', '_')}-1.dist-info"
    return {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{info}/RECORD": f"{module},,\n",
    }


def test_a_checkout_is_not_taken_for_the_release_that_it_shadows(project, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "tabicl"]:
        monkeypatch.delitem(sys.modules, name)
    project({"tabicl/__init__.py": ""})
    assert origins.version_of("tabicl") == UNKNOWN
    project({"../pyproject.toml": '[project]\nname = "TabICL"\nversion = "2.1.1"'})
    assert origins.version_of("tabicl") == "2.1.1"
    assert origins.version_of("no-such-thing") is None


def test_the_commit_is_that_of_tracked_files_only(project):
    root = project({"acme/__init__.py": "", "acme_untracked.py": ""})

    def git(*arguments):
        identity = "-c", "user.name=t", "-c", "user.email=t@example.invalid"
        return subprocess.check_output(["git", *identity, *arguments], cwd=root.parent, text=True).strip()

    for command in ("init -q", "add src/acme", "commit -qm first"):
        git(*command.split())
    found = code.describe(["acme", "acme_untracked"]).packages
    assert (found["acme commit"], "acme_untracked commit" in found) == (git("rev-parse", "HEAD"), False)
    project({"acme/__init__.py": "x = 1"})
    assert code.describe(["acme"]).packages["acme commit"].endswith(" with changes")


def test_relative_imports_and_linked_folders_are_followed(project, tmp_path):
    (linked := tmp_path / "elsewhere").mkdir()
    root = project({"acme_loose/a.py": "from .b import x", "acme_loose/b.py": "", "acme/__init__.py": ""})
    (root / "acme" / "part").symlink_to(linked)
    (linked / "circle").symlink_to(root / "acme")
    before = code.describe(["acme_loose.a", "acme"]).packages
    (linked / "c.py").write_text("x = 1")
    project({"acme_loose/b.py": "x = 1"})
    after = code.describe(["acme_loose.a", "acme"]).packages
    assert {name for name in after if after[name] != before[name]} == {"acme source", "acme_loose.b source"}


def test_the_module_that_merely_names_an_adapter_is_recorded(project):
    from tfmcert.measure.pipeline import Bench
    from tfmcert.measure.setting import Setting

    project({"acme_named.py": "from tfmcert.models.registry import BUILT_IN\nADAPTER = BUILT_IN['tabdpt-v1.2']"})
    setting = Setting(model="acme_named:ADAPTER", weights="untrained", data="", label="")
    assert "acme_named" in Bench().subject(setting).provenance().modules


def test_code_that_changed_under_a_running_process_is_unknown(project):
    root = project({"acme.py": ""})
    assert code.describe(["acme"]).packages["acme source"] != UNKNOWN
    (root / "acme.py").write_text("x = 1")
    assert code.describe(["acme"]).packages["acme source"] == UNKNOWN


@pytest.fixture
def rerun(project, cli, grid, tmp_path):
    """A model in a distribution of another name, its adapter in a loose file, and a dependency of its own."""
    model, adapter = SMOOTHER.split("class SmootherAdapter")
    project(
        {
            "acme/__init__.py": model,
            "acme/settings.json": "{}",
            "acme_helper.py": "",
            "acme_kernels.py": "",
            "acme_adapter.py": "import tfmcert, acme_helper\nfrom acme import Smoother\nclass SmootherAdapter"
            + adapter.replace('"smoother"', '"acme-models"'),
            **installed("acme-models", "1.0", "acme/__init__.py", "Requires-Dist: acme-kernels"),
            **installed("acme-kernels", "1.0", "acme_kernels.py"),
        }
    )
    torch.save({"bandwidth": 3.0}, tmp_path / "w.pt")
    path, out = grid(models=["acme_adapter:ADAPTER"], weights="w.pt", contexts=1, rows=12), tmp_path / "out"
    assert cli("run", path, "--out", out).code == 0
    cli("gate", out, "--update-baseline --baseline", baseline := tmp_path / "baseline.json")

    def rerun(edits):
        project(edits)
        return cli("run", path, "--out", out).out, cli("gate --json", out, "--baseline", baseline).json

    return rerun


@pytest.mark.parametrize(
    ("edits", "named", "passes"),
    [
        ({}, None, True),
        (
            {"acme/__init__.py": SMOOTHER.split("class SmootherA")[0].replace("@ labels", "@ labels.tanh()")},
            "acme source",
            False,
        ),
        ({"acme/settings.json": "[]"}, "acme files", True),
        ({"acme_helper.py": "x = 1"}, "acme_helper source", True),
        (installed("acme-kernels", "2.0", "acme_kernels.py"), "acme-kernels", True),
    ],
)
def test_any_change_of_code_is_measured_again_and_named(rerun, edits, named, passes):
    tally, gated = rerun(edits)
    assert ("1 measured" if named else "1 unchanged") in tally
    assert [change.partition(":")[0] for change in gated["settings"][0]["differences"]] == [f"package {named}"] * bool(
        named
    )
    assert gated["passed"] == passes


def test_a_record_with_anything_unknown_is_never_reused(project, cli, grid, tmp_path):
    project({"acme_whole.py": SMOOTHER})
    torch.save({"bandwidth": 3.0}, tmp_path / "w.pt")
    path = grid(models=["acme_whole:SmootherAdapter"], weights="w.pt", contexts=1, rows=12)
    assert all("1 measured" in cli("run", path, "--out", tmp_path / "out").out for _ in range(2))
    (record,) = (json.loads(path.read_text()) for path in tmp_path.glob("out/records/*"))
    assert (record["inputs"]["packages"]["smoother"], record["inputs"]["unknown"]) == (UNKNOWN, ["code"])


def test_the_fixture_names_other_features_and_admits_what_it_cannot_see(tmp_path, task, y):
    def failure(name, before, after):
        Assertions(tmp_path / name, update=True).assert_matches_baseline(*before)
        with pytest.raises(AssertionError) as raised:
            Assertions(tmp_path / name, update=False).assert_matches_baseline(*after)
        return str(raised.value)

    X, labels, X_query = task
    moved = failure("a", (BayesianRidge(), *task), (BayesianRidge(), np.flipud(X), labels, X_query))
    assert ("differs from the baseline in features" in moved, "the same" in moved) == (True, False)
    bare = failure("b", (lambda v: v[0] * v[1], y), (lambda v: v[0] * v[2], y))
    assert "whether these differ: weights, features or options" in bare
    assert "the code, dependencies, order of the labels, platform" in bare


def test_the_precision_is_the_one_that_ran():
    with watching_precision() as plain:
        torch.nn.Linear(2, 2)(torch.ones(2))
    with watching_precision() as cast, torch.autocast("cpu", torch.bfloat16):
        torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(1, 2)).float()
    assert (plain.name, cast.name) == ("float32", "bfloat16")
