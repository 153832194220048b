"""`tfmcert compare`, on a toy estimator."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tfmcert.compare import cache
from tfmcert.compare.comparison import compare
from tfmcert.compare.environments import Overlay
from tfmcert.compare.inside import settings_of
from tfmcert.compare.jobs import Job
from tfmcert.compare.measuring import Measured, Measurer
from tfmcert.compare.programs import Interpreter
from tfmcert.compare.sides import Checkpoint, parse_side
from tfmcert.compare.steps import crash
from tfmcert.errors import UnavailableError
from tfmcert.gate.judging import gate
from tfmcert.measure.record import Inputs, Record, Result, Weights
from tfmcert.measure.setting import SettingRun

DEPENDS_ON_THE_BATCH = "p + 0.1 * (len(p) == 1)"
ALONE = "contracts.queries/alone/plain"


def keys(findings):
    return [finding["key"] for finding in findings]


def test_an_uncommitted_bug_fails_and_nothing_of_the_users_changes(
    cli, project, toy, grid, forked, tmp_path, monkeypatch
):
    project.commit(toy())
    project.write(toy(DEPENDS_ON_THE_BATCH))
    before = project.state()
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("PYTHONPATH", str(project.folder), prepend=os.pathsep)
    done = cli(
        "compare toy:Toy .@HEAD . --grid", grid, "--markdown", tmp_path / "summary.md", "--out", tmp_path / "out"
    )

    assert done.code == 1
    assert "1. queries/alone/plain is broken" in done.out
    assert "queries/alone/plain is broken" in (tmp_path / "summary.md").read_text()
    assert "queries/alone/plain is broken" in (tmp_path / "out/report.html").read_text()
    assert project.state() == before
    old, new = sorted((tmp_path / "out/runs").iterdir())
    assert ALONE in cli("gate --json", new, "--baseline", old).out


def test_a_commit_is_measured_by_the_recipe_in_a_process_of_its_own(project, toy, monkeypatch):
    """The working tree, which is on the import path and is the working folder, would crash in another way."""
    project.commit(toy("float(open('scale.txt').read())") | {"scale.txt": "committed"})
    project.write(toy("1 / 0") | {"scale.txt": "edited"})
    before = project.state()
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("PYTHONPATH", str(project.folder), prepend=os.pathsep)
    said = []
    measured = Measurer(said.append)(parse_side(".@HEAD"), Job(model="toy:Toy", counts=False))
    crashes = [crash(setting).message for setting in gate(measured.run).settings]
    assert len(crashes) == 2
    assert all("to float: 'committed'" in message for message in crashes)
    assert any("[contracts], context 0" in line for line in said)
    assert project.state() == before


def test_time_and_memory_are_measured_in_turns_and_gated_as_ratios(grid):
    """The figures are made up here, so that nothing is timed."""
    seconds, order = {"old": iter([1.0, 3.0, 1.1]), "new": iter([2.5, 2.0, 2.2])}, []

    class Scripted(Measurer):
        def __call__(self, side, job, repeat=0):
            (setting,) = settings_of(job)
            order.append((side.label, self.fresh))
            figures = {"predict_seconds": next(seconds[side.label]), "peak_memory": 100} if self.fresh else {"nmse": 1}
            setting = setting if self.fresh else setting.model_copy(update={"measurements": ()})
            about = Weights(kind="none", description="")
            inputs = Inputs(weights=about, packages={}, platform="", context_digest="", options={"method": "none"})
            record = Record(model="toy:Toy", dataset="", context=0, inputs=inputs, result=Result(figures=figures))
            return Measured(side.label, [SettingRun(setting, [record])])

    sides = [Checkpoint(label, label) for label in seconds]
    found = compare(
        sides, Job(model="toy:Toy", grid=grid, counts=False), Scripted(), {"predict_seconds": 1.5, "peak_memory": 1.1}
    )
    assert order[2:] == [(label, True) for label in ("old", "new", "new", "old", "old", "new")]
    assert [(f.check.key, f.check.value) for f in found.steps[0].failures] == [("cost.predict_seconds", 2.0)]
    assert found.exit_code == 1


def test_a_history_tells_new_failures_from_fixed_ones(cli, project, toy, grid, forked):
    """The grid excuses the bug, which must not let it in."""
    grid.write_text(grid.read_text() + "known_failures = { 'queries/alone/*' = 'on purpose' }")
    answers = "p", DEPENDS_ON_THE_BATCH, "p + 0", "p * 1.01"
    sides = [Path(f"{project.folder}@{project.commit(toy(answer))}") for answer in answers]
    found = cli("compare toy:Toy", *sides, "--json --grid", grid)

    assert (found.code, found.json["passed"], found.json["first_layer"]) == (1, False, None)
    assert [[keys(step[kind]) for kind in ("failures", "shared", "fixed")] for step in found.json["steps"]] == [
        [[ALONE], [], []],
        [[], [], [ALONE]],
        [["contracts.tables/plain"], [], []],
    ]
    assert "contracts that hold" in Path(found.json["report"]).read_text()


def test_pasting_what_was_printed_accepts_that_change_and_not_the_next(cli, project, toy, grid, forked):
    sides = [Path(f"{project.folder}@{project.commit(toy(answer))}") for answer in ("p", "p * 1.01", "p * 1.02")]
    red = cli("compare toy:Toy", *sides[:2], "--no-counts --json --grid", grid)
    assert red.code == 1
    grid.write_text(grid.read_text() + red.json["accept"])
    steps = cli("compare toy:Toy", *sides, "--no-counts --json --grid", grid).json["steps"]
    assert [step["passed"] for step in steps] == [True, False]

    grid.write_text(red.json["accept"])
    recipe, accepting = (settings_of(Job(model="tabicl-v2", weights="miniature", grid=one)) for one in (None, grid))
    assert all(setting.accept for setting in accepting)
    assert [setting.model_copy(update={"accept": ()}) for setting in accepting] == recipe


def test_a_broken_release_passes_against_itself_and_is_measured_twice(cli, publish, toy, grid, forked):
    publish("toy", "1.0", toy(DEPENDS_ON_THE_BATCH))
    done = cli("compare toy:Toy toy==1.0 toy==1.0 --grid", grid)
    assert done.code == 0
    assert "Failing on both sides, and no worse: queries/alone/plain" in done.out
    assert len(list((cache.root() / "runs").glob("*/run.json"))) == 2


def test_an_adapter_may_be_known_only_inside_its_releases(cli, publish, forked, grid, tmp_path):
    source = (Path(__file__).parents[2] / "docs/recipe/smoother_adapter.py").read_text()
    for version, text in ("1.0", source), ("2.0", source.replace(".softmax(-1)", ".mul(1.05).softmax(-1)")):
        entry = {f"smoother-{version}.dist-info/entry_points.txt": "[tfmcert.models]\nsmooth = smoother:ADAPTER"}
        publish("smoother", version, {"smoother.py": text, **entry})
    torch.save({"bandwidth": 2.0}, tmp_path / "smooth.pt")
    grid.write_text("models = ['smooth']\ndatasets = ['diabetes']\nrows = 16\ncontexts = 1\nqueries = 1")
    found = cli("compare smooth smoother==1.0 smoother==2.0 --json --grid", grid, "--weights", tmp_path / "smooth.pt")
    assert (found.code, found.json["first_layer"]) == (1, "the network")
    assert "drift.predictions" in keys(found.json["steps"][0]["failures"])


def test_checkpoints_are_compared_on_the_installed_code(cli, project, forked, grid, monkeypatch):
    project.write({"smoother.py": (Path(__file__).parents[2] / "docs/recipe/smoother_adapter.py").read_text()})
    monkeypatch.chdir(project.folder)
    for name, bandwidth in ("a.pt", 2.0), ("b.pt", 2.1):
        torch.save({"bandwidth": bandwidth}, name)
    grid.write_text("models = ['other']\ndatasets = ['diabetes']\nrows = 16\ncontexts = 1\nqueries = 1")
    done = cli("compare smoother:ADAPTER a.pt b.pt --grid", grid)
    assert done.code == 1
    assert re.search(r"What differs: weights: file a\.pt.* -> file b\.pt", done.out)


def test_a_bare_estimator_is_measured_again_since_it_may_read_anything(cli, project, toy, grid, forked, monkeypatch):
    scaled = "p * float(__import__('os').environ.get('SCALE', 1))"
    sides = [Path(f"{project.folder}@{project.commit(toy(answer))}") for answer in ("p", scaled)]
    assert cli("compare toy:Toy", *sides, "--grid", grid).code == 0
    monkeypatch.setenv("SCALE", "9")
    assert cli("compare toy:Toy", *sides, "--grid", grid).code == 1


def test_results_with_a_whole_provenance_are_reused_until_they_are_damaged(grid, forked):
    grid.write_text("models = 'tabdpt-v1.2'\ndatasets = 'diabetes'\nrows = 16\ncontexts = 1\nqueries = 1")

    def record(measure):
        (part,) = measure(Checkpoint("", "miniature"), Job(model="tabdpt-v1.2", grid=grid, counts=False)).run
        (file,) = cache.root().glob("runs/*/records/*.json")
        return part.records[0].result.figures, file, file.stat().st_mtime_ns

    figures, file, written = record(Measurer())
    assert record(Measurer()) == (figures, file, written)
    file.write_text(file.read_text().replace('"nmse": ', '"nmse": 1'))
    assert record(Measurer())[0] == figures


def test_a_cache_whose_files_are_all_cut_short_heals(cli, publish, project, toy, grid, forked):
    publish("toy", "1.0", toy())
    project.commit(toy())
    command = "compare toy:Toy toy==1.0", project.folder, "--grid", grid
    assert cli(*command).code == 0
    for file in cache.root().glob("*/*/**/*"):
        if file.is_file() and not file.is_symlink():
            os.truncate(file, file.stat().st_size // 2)
    assert cli(*command).code == 0


def test_a_side_that_cannot_be_installed_never_passes(cli, project, toy, grid, forked):
    project.write(toy())
    found = cli("compare toy:Toy", project.folder, "toy==9", project.folder, "--json --grid", grid)
    assert (found.code, found.json["passed"], found.json["steps"][0]["passed"]) == (3, False, True)
    assert "cannot be installed: No matching distribution" in found.json["sides"][1]["error"]


def test_sides_that_both_crash_do_not_pass(cli, project, toy, grid, forked):
    project.write(toy("1 / 0"))
    done = cli("compare toy:Toy", project.folder, project.folder, "--grid", grid)
    assert done.code == 3
    assert "ZeroDivisionError" in done.out


def test_code_from_outside_the_side_is_noticed(project, another_project, toy, grid, forked, monkeypatch):
    lazily = toy()["toy.py"].replace("from toy_parts import answer", "")
    lazily = lazily.replace("        return answer", "        from toy_parts import answer\n        return answer")
    lacking = project.commit({"toy.py": lazily})
    project.commit(toy())
    another_project.write({"unrelated.py": ""})
    monkeypatch.setenv("PYTHONPATH", str(project.folder), prepend=os.pathsep)  # As an editable install would.
    sides = f"{project.folder}@{lacking}", str(another_project.folder)
    borrowed, unused = (Measurer()(parse_side(side), Job(model="toy:Toy", grid=grid)).problem for side in sides)
    assert "it has no module toy_parts" in borrowed
    assert "without importing any of this side's code" in unused


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("toy==1", "from 2 to"),
        ("toy==1 toy==2 --grid gone.toml", "no grid file"),
        ("toy==1 toy==2 --out .", "holds other files"),
        ("toy==1 toy", "neither a path"),
        ("toy==1 toy==2 --data visits.csv --target costs", "did you mean 'cost'"),
        ("toy==1 toy==2 --data few.csv", "few.csv is too small"),
        ("toy==1 toy==2 --data gone.csv", "no such file"),
        ("toy==1 toy==2 --target cost", "give that too"),
        ("toy==1 toy==2 --task regresion", "did you mean 'regression'"),
        ("toy==1 toy==2 --grid visits.csv", "not valid TOML"),
    ],
)
def test_bad_input_is_refused_before_anything_is_installed(cli, arguments, cause, visits, monkeypatch):
    monkeypatch.chdir(visits.parent)
    Path("few.csv").write_text("\n".join(visits.read_text().splitlines()[:9]))
    done = cli("compare toy:Toy", arguments)
    assert done.code == 2
    assert cause in done.err
    assert not (cache.root() / "wheels").exists()


def wait_until_gone(pid):
    deadline = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):  # An orphan is gone, or waits to be collected.
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


STUBBORN = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, file=sys.stderr)
subprocess.run("sleep 600 & echo $! >&2", shell=True)
time.sleep(600)
"""


@pytest.fixture
def stubborn(tmp_path):
    """A Python whose module `stubborn` hangs, with a child in another session and an orphan. It prints their ids."""
    (tmp_path / "stubborn.py").write_text(STUBBORN)
    return Interpreter(Overlay.create(tmp_path / "overlay", [tmp_path]).python, tmp_path)


def test_a_side_that_hangs_is_stopped_with_its_children(stubborn):
    said = []
    with pytest.raises(UnavailableError, match="took over 3 seconds"):
        stubborn.run("stubborn", say=said.append, timeout=3)
    assert len(said) == 2
    for pid in said:
        wait_until_gone(int(pid))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_a_parent_that_is_killed(stubborn, ending):
    program = "import sys; from tfmcert.compare.programs import Interpreter as I; "
    program += "I(*sys.argv[1:]).run('stubborn', say=print, timeout=None)"
    command = [sys.executable, "-u", "-c", program, stubborn.python, stubborn.folder]
    with psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": str(stubborn.folder)}) as parent:
        family = [int(parent.stdout.readline()) for _ in range(2)] + [child.pid for child in parent.children()]
        parent.send_signal(ending)
    for pid in family:
        wait_until_gone(pid)


@pytest.fixture
def visits(tmp_path):
    """A user's table with strings, flags, dates and gaps."""
    rows = [
        f"{n % 7 or ''},{'ab'[n % 2]},{n % 3 == 0},2024-01-{n % 28 + 1:02},{n * n % 11}.5,w{n % 2}" for n in range(30)
    ]
    (tmp_path / "visits.csv").write_text("\n".join(["age,kind,paid,day,cost,ward", *rows]))
    return tmp_path / "visits.csv"


@pytest.mark.parametrize(("target", "task"), [("cost", "regression"), ("ward", "classification")])
def test_a_users_table_is_added_for_the_task_of_its_target(visits, target, task):
    job = Job(model="tabicl-v2", weights="miniature", options={"n_estimators": 2})
    *recipe, added = settings_of(job.model_copy(update={"data": str(visits), "target": target}))
    assert recipe == settings_of(job)
    assert (added.known_task, added.data, added.target, added.wanted) == (task, str(visits), target, {"contracts"})
    assert all(setting.estimator["n_estimators"] == 2 for setting in (*recipe, added))


def test_a_checkpoint_may_be_a_classifiers(tmp_path):
    (tmp_path / "own.ckpt").touch()
    settings = settings_of(Job(model="tabicl-v2", weights=str(tmp_path / "own.ckpt"), task="classification"))
    assert {(setting.task, setting.weights) for setting in settings} == {("classification", str(tmp_path / "own.ckpt"))}


def test_the_cost_is_counted_unless_that_is_turned_off(grid):
    jobs = Job(model="tabicl-v2", grid=grid), Job(model="tabicl-v2", weights="miniature", counts=False)
    assert [sum("counts" in setting.wanted for setting in settings_of(job)) for job in jobs] == [1, 0]


def test_sides_of_different_tasks_are_refused(cli, project, forked, grid):
    files = ({"toy.py": f"from sklearn.dummy import Dummy{kind} as Toy"} for kind in ("Regressor", "Classifier"))
    done = cli("compare toy:Toy", *(Path(f"{project.folder}@{project.commit(each)}") for each in files), "--grid", grid)
    assert done.code == 2
    assert "give sides of one task" in done.err


READER = """
import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge


def read(column):
    if column.dtype.kind == "M":
        return column.dt.{part}
    return column.astype(float).fillna({gap}) if column.dtype.kind in "biuf" else column.astype(str).str.len()


class Toy(Ridge):
    def fit(self, X, y):
        return super().fit(self.numbers(X), y)

    def predict(self, X):
        return super().predict(self.numbers(X))

    def numbers(self, X):
        return np.nan_to_num(X.apply(read).to_numpy(float)) if isinstance(X, pd.DataFrame) else X
"""


def test_a_change_in_how_a_users_table_is_read_is_seen(cli, project, grid, forked, visits, tmp_path):
    header, *rows = visits.read_text().splitlines()
    visits.write_text("\n".join([header, *rows * 11]))
    readers = (READER.format(part=part, gap=gap) for part, gap in [("day", 0), ("day", "0.0"), ("month", "0.0")])
    sides = [Path(f"{project.folder}@{project.commit({'toy.py': reader})}") for reader in readers]
    summary = tmp_path / "summary.md"
    found = cli("compare toy:Toy", *sides, "--json --grid", grid, "--target cost --data", visits, "--markdown", summary)
    same, changed = found.json["steps"]
    assert (same["passed"], keys(changed["findings"])) == (True, ["contracts.data/plain"])
    assert re.search(r"a sample of \d+ of the 330 rows of visits.csv", summary.read_text())
