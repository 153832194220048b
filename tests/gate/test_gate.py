import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tfmcert.gate.judging import gate
from tfmcert.grid.reading import read_grid
from tfmcert.measure.pipeline import measure
from tfmcert.measure.record import Record
from tfmcert.measure.setting import SettingRun
from tfmcert.store import files
from tfmcert.store.baselines import Baseline
from tfmcert.store.folder import Manifest
from tfmcert_suites.models.test_models import GRIDS
from tfmcert_suites.studies import regressions

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture
def run(tmp_path):
    """A stored run of two settings, to be edited."""
    return Path(shutil.copytree(FORMAT_1 / "run", tmp_path / "run"))


def edit(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def edit_result(run, change):
    edit(sorted(run.glob("records/tabdpt*"))[0], lambda record: change(record["result"]))


def test_format_1_opens_whole(cli):
    documents = [(FORMAT_1 / "baseline.json", Baseline), (FORMAT_1 / "run/run.json", Manifest)]
    for path, kind in documents + [(path, Record) for path in FORMAT_1.glob("run/records/*")]:
        assert files.read(path, kind).model_dump(mode="json", exclude_unset=True) == json.loads(path.read_text())
    assert cli("gate", FORMAT_1 / "run", "--baseline", FORMAT_1 / "baseline.json").code == 0


def test_todays_code_still_matches_a_format_1_baseline(cli, tmp_path):
    assert cli("run", FORMAT_1 / "grid.toml", "--out", tmp_path).code == 0
    result = cli("gate", tmp_path, "--baseline", FORMAT_1 / "baseline.json")
    assert result.code == 0, result.out


@pytest.mark.parametrize(
    ("name", "figure", "passes_below"),
    [
        ("min_a_t_share", "a_t_share", True),
        ("min_x_sep_share", "x_sep_share", True),
        ("min_x_sep_lower", "x_sep_lower", True),
        ("min_attention_drop", "attention_x_sep_drop", True),
        ("max_nmse", "nmse", False),
    ],
)
def test_a_threshold_applies_to_the_mean(cli, run, name, figure, passes_below):
    mean = cli("gate --json", run).json["settings"][0]["figures"][figure]
    values = [json.loads(path.read_text())["result"]["figures"][figure] for path in run.glob("records/tabdpt*")]
    assert mean == pytest.approx(sum(values) / 2)
    for factor, passes in ((0.999, passes_below), (1.001, not passes_below)):
        edit(run / "run.json", lambda m, f=factor: m["settings"][0]["thresholds"].update({name: mean * f}))
        assert cli("gate", run).code == (0 if passes else 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda result: result.update(verdict="undecided", reason="a stray detach"), "is undecided: a stray detach"),
        (lambda result: result.update(verdict="nonlinear"), "it must be joint"),
        (lambda result: result["figures"].update(a_t=float("nan")), "has NaN for a_t"),
        (lambda result: result["figures"].pop("x_sep_share"), "has NaN for x_sep_share|was not measured"),
        (lambda result: result["figures"].update(validation_passed=0), "contexts that validate is 0.5"),
        (lambda result: result["fingerprint"]["curvature"][0].__setitem__(0, float("nan")), "NaN in its fingerprint"),
    ],
)
def test_a_bad_result_never_passes_nor_becomes_a_baseline(cli, run, tmp_path, change, message):
    edit_result(run, change)
    result = cli("gate", run, "--update-baseline --baseline", tmp_path / "b.json")
    assert result.code == (3 if "undecided" in message else 1)
    assert any(part in result.out for part in message.split("|")), result.out
    assert not (tmp_path / "b.json").exists()


@pytest.mark.parametrize("operator", ["predictions", "sensitivities", "curvature"])
def test_drift_in_each_operator_fails_unless_tolerated(cli, run, operator):
    def gate(*flags):
        return cli("gate", run, "--baseline", FORMAT_1 / "baseline.json", *flags)

    def move(result):
        rows = result["fingerprint"][operator]
        rows[1] = [value + 0.01 if operator == "predictions" else value * 0.99 for value in rows[1]]

    edit_result(run, move)
    failed = gate()
    assert failed.code == 1
    assert f"the drift in {operator} is 0.01" in failed.out
    assert [finding["key"] for finding in gate("--json").json["findings"]] == [f"drift.{operator}"]
    assert "likewise" not in failed.out
    assert "The records show no difference" in failed.out
    assert gate("--summary-only").code == 0
    edit(run / "run.json", lambda manifest: manifest["settings"][0]["drift"].update({operator: 0.011}))
    assert gate().code == 0


def test_nothing_missing_passes(cli, run, tmp_path):
    baseline = Path(shutil.copy(FORMAT_1 / "baseline.json", tmp_path))
    assert cli("gate", run, "--baseline", tmp_path / "absent.json").code == 2
    assert cli("gate", tmp_path / "absent").code == cli("gate --summary-only", run).code == 2
    assert not (tmp_path / "absent.json").exists()
    edit(baseline, lambda stored: stored["records"].pop())
    assert "the baseline has 1 contexts and this run has 2" in cli("gate", run, "--baseline", baseline).out
    edit(baseline, lambda stored: stored["records"].pop())
    assert "the baseline has no such setting" in cli("gate", run, "--baseline", baseline).out
    edit(run / "run.json", lambda manifest: manifest["settings"].pop())
    assert cli("gate", run, "--baseline", baseline).code == 0
    assert "in the baseline and not in this run" in cli("gate", run, "--baseline", FORMAT_1 / "run").out
    next(run.glob("records/tabdpt*")).unlink()
    assert cli("gate", run).code == 3
    edit(run / "run.json", lambda manifest: manifest["settings"].pop())
    assert (cli("gate", run).code, cli("gate --json", run).json["passed"]) == (3, False)


def test_a_run_is_not_its_own_baseline(cli, run):
    result = cli("gate", run, "--baseline", run / ".." / run.name)
    assert (result.code, "is its own baseline" in result.err) == (2, True)


def test_a_baseline_does_not_grow_with_the_rows_and_holds_the_layers_once(cli, grid, tmp_path):
    def stored(**changes):
        cli("run", grid(method="sketch", products=8, **changes), "--out", tmp_path / "run")
        cli("gate", tmp_path / "run", "--update-baseline --baseline", tmp_path / "baseline.json")
        return json.loads((tmp_path / "baseline.json").read_text())["records"]

    def numbers(value):
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
        return 1 if parts is None else sum(map(numbers, parts))

    (first, second), (longer,) = stored(rows=12), stored(rows=48, contexts=1)
    assert numbers(longer) == numbers(first)
    assert first["result"]["readings"].keys() - second["result"]["readings"].keys() == {"layers", "tensors"}
    assert first["result"]["details"] == {}


def test_a_failure_names_what_differs(cli, grid, tmp_path):
    baseline = tmp_path / "baseline.json"
    cli("run", grid(contexts=1), "--out", tmp_path / "old")
    cli("gate", tmp_path / "old", "--update-baseline --baseline", baseline)
    edit(baseline, lambda b: b["records"][0]["inputs"].update(platform="Darwin arm64", packages={"tabdpt": "1.1"}))
    same = cli("gate", tmp_path / "old", "--baseline", baseline)
    assert (same.code, "platform: Darwin arm64 ->" in same.out) == (0, True)

    cli("run", grid(contexts=1, weights="untrained"), "--out", tmp_path / "new")
    out = cli("gate", tmp_path / "new", "--baseline", baseline).out
    assert "What differs: weights: trained miniature -> random copy" in out
    assert "tabdpt 1.1 -> 1.2.0" in out
    assert "sha256" not in out
    cli("run", grid(contexts=1, seed=1), "--out", tmp_path / "new")
    assert "seed changed from 0 to 1" in cli("gate", tmp_path / "new", "--baseline", baseline).out


def test_a_new_generation_is_compared_on_its_summary(cli, grid, tmp_path):
    cli("run", grid(contexts=1), "--out", tmp_path / "old")
    for tolerance, code in (("share = 1, nmse = 9", 0), ("share = 0, nmse = 9", 1)):
        cli("run", grid(f"drift = {{ {tolerance} }}", contexts=1, models=["tabicl-v2"]), "--out", tmp_path / "new")
        assert (
            cli("gate", tmp_path / "new", "--summary-only --against tabdpt-v1.2 --baseline", tmp_path / "old").code
            == code
        )


def test_a_baseline_never_overwrites_another_file(cli, run, tmp_path):
    (tmp_path / "notes.json").write_text("{}")
    assert cli("gate", run, "--update-baseline --baseline", tmp_path / "notes.json").code == 2
    assert (tmp_path / "notes.json").read_text() == "{}"


def test_names_stay_text_in_every_output(cli, grid, tmp_path):
    name = "<script>[x](http://e)|`\x1b"
    dataset = f"[{{ data = 'diabetes', name = {json.dumps(name)} }}]"
    path = grid("thresholds.max_nmse = 0", contexts=1, measurements=["sources"])
    path.write_text(path.read_text().replace('["diabetes"]', dataset))
    cli("run", path, "--out", tmp_path / "out")
    (tmp_path / "summary.md").write_text("earlier step\n")
    result = cli("gate", tmp_path / "out", "--junit", tmp_path / "j.xml", "--markdown", tmp_path / "summary.md")
    assert name[:-1] in result.out
    assert "\x1b" not in result.out

    case = ElementTree.parse(tmp_path / "j.xml").find("testsuite/testcase")
    assert case.get("name").startswith(name[:-1])
    assert "NMSE" in case.find("failure").get("message")
    summary = (tmp_path / "summary.md").read_text()
    assert summary.startswith("earlier step\n### tfmcert gate. FAILED")
    assert not {"<", "[", "`"} & set(summary)

    assert cli("report", tmp_path / "out", "--baseline", tmp_path / "out").code == 0
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script" not in page
    assert page.count('src="data:image/png') == page.count("src=") == 4
    headings = [
        "Did anything break?",
        "&lt;script&gt;",
        "Baseline against candidate",
        "From the Hessian",
        "Where the interaction arises",
    ]
    assert sorted(headings, key=page.index) == headings


def test_planted_regressions_are_caught():
    outcomes = dict(regressions.outcomes(rows=16, queries=1))
    assert outcomes.pop("nothing").passed
    assert [name for name, outcome in outcomes.items() if outcome.passed] == []
    assert len(outcomes) == 6


@pytest.mark.parametrize("setting", read_grid(GRIDS / "quick.toml")[::4], ids=lambda setting: setting.model)
def test_untrained_copies_fail_the_suite(setting):
    outcome = gate([SettingRun(setting, measure(setting.model_copy(update={"weights": "untrained", "products": 8})))])
    assert "thresholds.max_nmse" in [check.key for check in outcome.settings[0].failures]
