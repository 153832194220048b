"""The workflow that `init` writes."""

import json
import os
import subprocess
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from tfmcert.compare import workflow
from tfmcert.compare.workflow import render_workflow
from tfmcert.errors import InputError


def jobs(*arguments):
    return yaml.safe_load(render_workflow(*arguments))["jobs"]


def script(job, words):
    return next(step["run"] for step in job["steps"] if words in step.get("run", ""))


def test_the_manual_has_the_workflow_that_init_writes(monkeypatch):
    monkeypatch.setattr(workflow, "tfmcert_source", lambda: "")
    assert (Path(__file__).parents[2] / "docs/recipe/tfmcert.yml").read_text() == render_workflow("tabicl-v2")


@pytest.mark.parametrize(("model", "small"), [("tabpfn-v3", "miniature"), ("tabpfn-v2", "untrained")])
def test_a_pull_request_gets_small_weights_and_no_secret_and_nothing_is_cached(model, small):
    pull, push = jobs(model).values()
    assert f"--weights {small}" in script(pull, "tfmcert compare")
    assert "--weights" not in script(push, "tfmcert compare")
    assert "secrets." not in str(pull)
    assert "secrets.TABPFN_TOKEN" in str(push)
    assert "'push'" in push["if"]
    assert not any(
        "cache" in step.get("uses", "") or "cache" in step.get("with", ()) for step in pull["steps"] + push["steps"]
    )


@pytest.mark.parametrize("arguments", [("tabpfn-v3", "own.ckpt"), ("sklearn.linear_model:Ridge",)])
def test_weights_that_need_no_download_serve_both_tiers(arguments):
    assert not any(words in str(jobs(*arguments)) for words in ("--weights", "--task", "secrets."))


def test_a_push_is_compared_with_what_it_replaced_and_a_tag_with_the_one_before(project):
    commits = [project.commit({}) for _ in range(4)]
    project.git("tag", "v1", commits[0])
    project.git("tag", "v2")
    finding = script(jobs("tabicl-v2")["branch-or-release"], "GITHUB_ENV") + 'git rev-parse "$OLD"'

    def older(kind, before):
        variables = os.environ | dict(GITHUB_REF_TYPE=kind, OLD=before, GITHUB_ENV=os.devnull)
        return subprocess.check_output(["bash", "-ec", finding], cwd=project.folder, env=variables, text=True).strip()

    assert [older("tag", "0" * 40), older("branch", commits[1]), older("branch", "0" * 40)] == commits[:3]


def test_a_models_name_stays_one_argument(tmp_path):
    name = "it's: $(touch x) # <<a>>"
    for job in jobs(name).values():
        command = 'tfmcert() { printf "%s" "$2"; }\n' + script(job, "tfmcert compare")
        assert subprocess.check_output(["bash", "-c", command], cwd=tmp_path, text=True) == name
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
