"""The GitHub Actions workflow that compares a pull request with its base."""

import json
import shlex
from importlib import metadata
from pathlib import Path

from jinja2 import Template

from tfmcert.errors import InputError

WORKFLOW_PATH = Path(".github", "workflows", "tfmcert.yml")
TEMPLATE = Path(__file__).with_name("workflow.yml.jinja")


def render_workflow(model: str, weights: str | None = None) -> str:
    """The workflow's text. It reads the weights from gate.toml; here they only decide whether it needs a secret."""
    # GitHub expands an expression before the shell sees any quotes.
    if "${{" in model or not model.isprintable() or model.startswith("-"):
        raise InputError(f"{model!r} cannot be written into a workflow; give a model's name or module:attribute")
    # Jinja's usual braces are GitHub's too.
    template = Template(TEMPLATE.read_text(), "<%", "%>", "<<", ">>", trim_blocks=True, keep_trailing_newline=True)
    return template.render(
        model=shlex.quote(model),
        source=json.dumps(tfmcert_source()),
        needs_token="tabpfn" in model.lower() and (weights or "pretrained").lower() == "pretrained",
    )


def tfmcert_source() -> str:
    """The remote repository and commit that this tfmcert was installed from, or nothing if it came another way."""
    origin = json.loads(metadata.distribution("tfmcert").read_text("direct_url.json") or "{}")
    if "vcs_info" not in origin or origin["url"].startswith("file:"):
        return ""
    return f"{origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
