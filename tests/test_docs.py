"""The manual's examples run, its commands exist, and its links lead somewhere."""

import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer.main
from sklearn.linear_model import Ridge

import tfmcert
from tfmcert.assertions import Assertions
from tfmcert.cli import app
from tfmcert.contracts import relations, tables
from tfmcert.contracts.known import read_known
from tfmcert.grid.reading import read_grid
from tfmcert.measure.options import Accepted
from tfmcert_suites import reference

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def fenced(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def blocks(language):
    return [pytest.param(code, id=f"{p.stem}-{i}") for p in PAGES for i, code in enumerate(fenced(p, language))]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(code, tmp_path):
    assert "assert" in code
    exec(compile(code, "example", "exec"), names := {})
    for test in (function for name, function in names.items() if name.startswith("test_")):
        if "tfmcert" in inspect.signature(test).parameters:
            arguments = [Assertions(tmp_path / "baseline", update=update) for update in (True, False)]
        else:
            _, arguments = test.pytestmark[0].args
        assert arguments
        for argument in arguments:
            test(argument)


@pytest.mark.parametrize(
    "code",
    [*blocks("toml"), *(pytest.param(p.read_text(), id=p.stem) for p in sorted(ROOT.glob("docs/recipe/*.toml")))],
)
def test_grid_examples(code, tmp_path):
    (tmp_path / "grid.toml").write_text(code)
    assert read_grid(tmp_path / "grid.toml")


def test_the_entries_for_known_failures_and_accepted_changes_are_valid(tmp_path):
    (tmp_path / "known.toml").write_text(*fenced(ROOT / "docs/contracts.md", "ini"))
    assert read_known(tmp_path / "known.toml")
    (entry,) = tomllib.loads(*fenced(ROOT / "docs/pull-requests.md", "text"))["accept"]
    assert Accepted(**entry).moved


def test_a_contributed_trait_and_relation_are_crossed():
    declared = tables.TRAITS, relations._DECLARED
    before = [list(choices) for choices in declared]
    try:
        for code, module in zip(fenced(ROOT / "CONTRIBUTING.md", "py"), (tables, relations), strict=True):
            exec(code, dict(vars(module)))
        report = tfmcert.check_contracts(Ridge(), only="queries/backwards/tenths")
    finally:
        for choices, original in zip(declared, before, strict=True):
            choices[:] = original
    assert [each.status for each in report.contracts] == ["holds"]


@each_page
def test_commands_take_the_options_shown(page):
    script = "".join(fenced(page, "sh")).replace("\\\n", "")
    for line in re.findall(r"(?:^|&& )tfmcert (.*?)(?= &&|$)", script, re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        offered = {flag for option in COMMANDS[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= offered, line


@each_page
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower()


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [
        page.name for page in PAGES if page.name != "README.md" and f"]({page.relative_to(ROOT)})" not in readme
    ]


def test_the_source_names_only_pages_that_exist():
    sources = [
        ROOT / "Makefile",
        *(file for top in ("harness", "suites", "controls") for file in ROOT.glob(f"{top}/**/*.py")),
    ]
    named = {page for source in sources for page in re.findall(r"docs/[\w-]+\.md", source.read_text())}
    assert named
    assert not [page for page in named if not (ROOT / page).exists()]


def test_the_reference_of_figures_is_current():
    assert (ROOT / "docs/figures.md").read_text() == reference.page(), "run `make docs`"
