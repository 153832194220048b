"""The GitHub Actions workflow: pull requests on small weights, the default branch and releases on the grid's."""

import json
import shlex
from importlib import metadata
from pathlib import Path

from jinja2 import Template

from tfmcert.errors import InputError
from tfmcert.models import registry
from tfmcert.models.weights import has_miniature

WORKFLOW_PATH = Path(".github", "workflows", "tfmcert.yml")
TEMPLATE = Path(__file__).with_name("workflow.yml.jinja")


def render_workflow(model: str, weights: str = "pretrained") -> str:
    """The workflow's text, for the recipe of this model on these weights."""
    # GitHub expands an expression before the shell sees any quotes.
    if "${{" in model or not model.isprintable() or model.startswith("-"):
        raise InputError(f"{model!r} cannot be written into a workflow; give a model's name or module:attribute")
    try:
        adapter = registry.adapter_for(model) if weights.lower() == "pretrained" else None
    except InputError:  # A bare estimator brings its own weights.
        adapter = None
    can_build = adapter and adapter.configured("regression", {}).architecture
    # Jinja's usual braces are GitHub's too.
    template = Template(TEMPLATE.read_text(), "<%", "%>", "<<", ">>", trim_blocks=True, keep_trailing_newline=True)
    return template.render(
        model=shlex.quote(model),
        source=json.dumps(tfmcert_source()),
        small=can_build and ("miniature" if has_miniature(model) else "untrained"),
        by_task=adapter and len(adapter.architectures) > 1,
        token=adapter and adapter.token_variable,
    )


def tfmcert_source() -> str:
    """The remote repository and commit that this tfmcert was installed from, or nothing if it came another way."""
    origin = json.loads(metadata.distribution("tfmcert").read_text("direct_url.json") or "{}")
    if "vcs_info" not in origin or origin["url"].startswith("file:"):
        return ""
    return f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
