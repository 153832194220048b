"""The workflow that `init` writes."""

import json
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from tfmcert.compare import workflow
from tfmcert.compare.workflow import render_workflow
from tfmcert.errors import InputError


def steps(text):
    return yaml.safe_load(text)["jobs"]["compare"]["steps"]


def comparing(text):
    return next(step for step in steps(text) if "tfmcert compare" in step.get("run", ""))


def test_the_manual_has_the_workflow_that_init_writes(monkeypatch):
    monkeypatch.setattr(workflow, "tfmcert_source", lambda: "")
    assert (Path(__file__).parents[2] / "docs/recipe/tfmcert.yml").read_text() == render_workflow("tabicl-v2")


def test_the_cache_holds_the_checkpoints_and_no_token():
    text = render_workflow("tabpfn-v3")
    (cached,) = (step["with"]["path"] for step in steps(text) if step.get("uses", "").startswith("actions/cache"))
    variables = comparing(text)["env"]
    assert cached.startswith("${{ runner.temp }}/")
    assert {name for name in variables if variables[name].startswith(cached)} == {
        "HF_HUB_CACHE",
        "TABPFN_MODEL_CACHE_DIR",
    }
    assert text.count("secrets.") == 1
    assert "TABPFN_TOKEN" in variables
    assert "secrets." not in render_workflow("tabpfn-v3", "miniature") + render_workflow("tabicl-v2")


def test_a_models_name_stays_one_argument(tmp_path):
    name = "it's: $(touch x) # <<a>>"
    script = 'tfmcert() { printf "%s" "$2"; }\n' + comparing(render_workflow(name))["run"]
    assert subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True) == name
    for name in "${{ github.token }}", "a\n- run: b", "--help":
        with pytest.raises(InputError, match="cannot be written"):
            render_workflow(name)


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (
            {"url": "https://example.invalid/t", "vcs_info": {"vcs": "git", "commit_id": "ab"}},
            "git+https://example.invalid/t@ab",
        ),
        ({"url": "file:///home/t", "vcs_info": {"vcs": "git", "commit_id": "ab"}}, ""),
        ({"url": "file:///home/t", "dir_info": {}}, ""),
    ],
)
def test_tfmcert_is_installed_from_where_this_one_came(origin, source, tmp_path, monkeypatch):
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda _: metadata.Distribution.at(tmp_path))
    assert yaml.safe_load(render_workflow("tabicl-v2"))["env"]["TFMCERT"] == source
