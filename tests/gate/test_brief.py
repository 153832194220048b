"""What is said of an outcome."""

import re
import subprocess
import sys
import tomllib
from dataclasses import replace

from tfmcert.compare.comparison import Comparison
from tfmcert.compare.steps import step
from tfmcert.gate.judging import gate
from tfmcert.gate.outcome import Finding, by_cause
from tfmcert.measure.checks import Check
from tfmcert.report import releases
from tfmcert.report.brief import Context, brief

COMPARING = Context(is_comparison=True)


def said(old, new, context=COMPARING):
    return brief(step(old, new).outcome, context)


def test_one_cause_is_one_finding_with_a_script_in_a_file(side, reading, tmp_path):
    names = [f"pairs/text+{index}" for index in range(40)] + ["values/../text", "other"]
    about = {name: {"finding": "values/../text", "script": f"print({name!r})"} for name in names[:-1]}
    old, new = side(dict.fromkeys(names, reading())), side(dict.fromkeys(names, reading("broken")), about=about)
    found = said(old, new, replace(COMPARING, scripts=tmp_path))
    lines = list(found.lines())
    assert lines[0].startswith("FAILED: 2 findings")
    assert [line.partition("?")[0] for line in lines[2:7]] == [question[:-1] for question in found.answers]
    assert [line for line in lines if re.match(r"\d\.", line)] == ["1. values/../text is broken", "2. other is broken"]
    assert len(lines) <= 20
    assert not any("print(" in text for text in (*lines, found.markdown("compare")))
    found.write_scripts()
    (script,) = tmp_path.iterdir()
    assert f"   Next: python {script}" in lines
    assert subprocess.check_output([sys.executable, script], text=True) == "values/../text\n"


def test_a_pass_says_what_was_and_was_not_checked(side, reading):
    old, new = side({"pairs/a": reading()}), side()
    text = "\n".join(said(old, new).lines())
    assert text.startswith("Passed")
    assert "1 of 1 contract" in text
    assert re.search(r"cost more\? +Not checked", text)
    assert re.search(r"Not compared.*pairs/a", text)
    assert brief(gate(new.run), Context()).answers["Is it better, or worse?"].startswith("Not checked")


def test_advice_fits_the_command(side, reading):
    old, moved, broken = (side({"a": one}) for one in (reading(), reading(at=1), reading("broken")))
    compared = said(old, moved)
    assert "--update-baseline" not in compared.markdown("compare")
    assert tomllib.loads(compared.markdown("compare").split("```")[1].removeprefix("toml"))["accept"]
    gated, refused = (brief(gate(new.run, old.baselines), Context()).markdown("gate") for new in (moved, broken))
    assert ("--update-baseline" in gated, "accept" in gated, "--update-baseline" in refused) == (True, False, False)


def test_no_cell_of_a_users_table_is_in_a_summary(side, tmp_path):
    old = side(data=str(tmp_path / "people.csv"))
    (part,) = old.run
    error = "ValueError: could not convert 'Ada Lovelace'"
    crashed = replace(
        old, run=[replace(part, records=[part.records[0].model_copy(update={"result": None, "error": error})])]
    )
    for found in said(old, crashed), said(crashed, old):
        assert "Ada" in "".join(found.lines())
        assert "Ada" not in found.markdown("compare")
        assert "ValueError" in found.markdown("compare")


def test_a_history_names_its_eventful_steps_and_an_entry_that_no_step_uses(side, reading):
    grid = '[[accept]]\nreason = "long ago"\nmissing = "0123abcd"'
    places = {"v1": 0, "v2": 0, "v3": 1, "v4": 1}
    sides = [side({"a": reading(at=at)}, label, grid) for label, at in places.items()]
    comparison = Comparison(sides, list(map(step, sides, sides[1:])))
    whole, failed = releases.briefs(comparison, releases.step_briefs(comparison, COMPARING))
    assert (whole.verdict, list(whole.answers)) == ("FAILED: 1 of 3 steps, at v3.", ["v2 -> v3"])
    assert "from v2 to v3" in failed.verdict
    assert any('"long ago" no longer applies, and is removable' in note for note in whole.notes)
    assert releases.as_json(comparison)["removable"] == [{"reason": "long ago", "missing": "0123abcd"}]

    sides = [side({"a": reading(at=at)}, label, failed.accept) for label, at in places.items()]
    comparison = Comparison(sides, list(map(step, sides, sides[1:])))
    whole, _ = releases.briefs(comparison, releases.step_briefs(comparison, COMPARING))
    assert whole.answers == {"v2 -> v3": "passed; accepted a"}


def test_each_fixed_cause_is_named_once(side, reading):
    causes = {"a": "a", "a/more": "a", "b": "b", "pairs/3": "c+d"}
    about = {name: {"finding": cause} for name, cause in causes.items()}
    old, new = side(dict.fromkeys(causes, reading("broken")), about=about), side(dict.fromkeys(causes, reading()))
    assert said(old, new).fixed == "a, b, c+d"


def test_a_cause_that_two_settings_name_by_different_cases_is_one():
    def failing(setting, name, cause, kind="gap"):
        return Finding(setting, Check(f"contracts.{name}", name, False, "", kind=kind, cause=cause))

    first = [failing("regressor", "a", "a"), failing("regressor", "b", "a")]
    assert len(by_cause([*first, failing("classifier", "b", "b")])) == 1
    assert len(by_cause([*first, failing("classifier", "b", "b", "TypeError")])) == 2


def test_many_findings_take_two_lines_each(side, reading, tmp_path):
    about = {name: {"detail": "word " * 99 + "in fit", "script": name, "statement": "It holds."} for name in "abcde"}
    old, new = side(dict.fromkeys(about, reading())), side(dict.fromkeys(about, reading("broken")), about=about)
    lines = list(said(old, new, replace(COMPARING, scripts=tmp_path)).lines())[8:18]
    assert all(re.fullmatch(r"\d\. . is broken: .{,140}in fit", line) for line in lines[::2])
    assert all("Next: python" in line for line in lines[1::2])
