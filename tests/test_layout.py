from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def import_cycle(*packages):
    """Imports inside functions count, and so do those for the type checker."""
    graph = grimp.build_graph(*packages, cache_dir=None)
    try:
        TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules}).prepare()
    except CycleError as error:
        return " -> ".join(reversed(error.args[1]))
    return None


def test_no_module_imports_itself_through_others():
    assert import_cycle("tfmcert", "tfmcert_controls", "tfmcert_suites") is None


@pytest.mark.parametrize("statement", ["import looped.first", "from looped import first", "from .first import second"])
def test_a_deferred_import_closes_a_cycle(statement, tmp_path, monkeypatch):
    (package := tmp_path / "looped").mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("from looped import second\n")
    (package / "second.py").write_text(f"def later():\n    {statement}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "looped.first -> looped.second" in import_cycle("looped")
