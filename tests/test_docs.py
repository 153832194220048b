"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tfmcert.grid.reading import read_grid
from tfmcert_suites import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples(code, tmp_path):
    from tfmcert.assertions import Assertions

    assert "assert" in code
    exec(compile(code, "example", "exec"), names := {})
    for name, function in names.items():
        if name.startswith("test_") and "(tfmcert)" in code:
            for update in (True, False):
                function(Assertions(tmp_path / name, update=update))


@pytest.mark.parametrize(
    "code", [*blocks("toml"), pytest.param((ROOT / "docs/recipe/gate.toml").read_text(), id="recipe")]
)
def test_grid_examples(code, tmp_path):
    (tmp_path / "grid.toml").write_text(code)
    assert read_grid(tmp_path / "grid.toml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}" in target.read_text().lower()


def test_the_reference_of_figures_is_current():
    assert (ROOT / "docs/figures.md").read_text() == reference.page(), "run `make docs`"
