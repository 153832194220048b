"""`tfmcert bisect`, on a toy estimator."""

import shlex
from pathlib import Path

import pytest

from tfmcert.compare import bisection
from tfmcert.compare.jobs import Job
from tfmcert.compare.measuring import Measured, Measurer
from tfmcert.compare.repository import Repository
from tfmcert.measure.record import Inputs, Record, Result, Weights
from tfmcert.measure.setting import Setting, SettingRun
from tfmcert.quality.result import Quality, Score

ALONE, REORDERED = "contracts.queries/alone/plain", "contracts.queries/reordered/plain"
NO_GAP = dict(gap=None, tolerance=None, script="")
BUG = "p + 0.1 * (len(p) == 1)"


def test_the_first_bad_commit_is_found_past_crashes_and_an_interruption(cli, project, toy, grid, forked, monkeypatch):
    answers = ["p", "p + 0", "1 / 0", "(", "p * 1", BUG, f"{BUG} + 0.1 * (p[1:2] == p[2:3]).any()"]
    commits = [project.commit(toy(answer), f"::error::$(touch {step})") for step, answer in enumerate(answers)]
    project.write({"toy_parts.py": "unfinished work"})
    before, judge = project.state(), bisection._Search._judged
    command = "bisect toy:Toy --bad main --good", commits[0], "--repo", project.folder, "--grid", grid

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(bisection._Search, "_judged", interrupt)
    stopped = cli(*command)
    assert stopped.code == 130
    assert "the same command resumes" in stopped.err

    monkeypatch.setattr(bisection._Search, "_judged", judge)
    done = cli(*command, "--json")
    assert (done.code, done.json["commit"]) == (0, commits[5])
    assert [[finding["key"] for finding in done.json[kind]] for kind in ("broken", "later")] == [[ALONE], [REORDERED]]
    skipped = {trial["commit"] for trial in done.json["tried"] if trial["mark"] == "skip"}
    assert skipped
    assert skipped == set(commits[2:4]) & {trial["commit"] for trial in done.json["tried"]}
    assert not any(line.lstrip().startswith("::") for line in done.err.splitlines())
    assert project.state() == before


def test_only_what_failed_is_run_again(cli, project, toy, grid, forked):
    variants = "[[variants]]\nname = 'a'\nmethod = 'black-box'\nbudget = 24\n[[variants]]\nname = 'b'\n"
    grid.write_text(grid.read_text() + variants + "only_contracts = ['tables/plain']")
    commits = [project.commit(toy(answer)) for answer in ("p", BUG, f"{BUG} + 0")]
    done = cli("bisect toy:Toy --bad HEAD --good HEAD~2 --repo", project.folder, "--grid", grid)
    assert f"The first bad commit is {commits[1]}" in done.out
    assert "fails: queries/alone/plain is broken" in done.out
    assert "queries/alone/plain" in Path(shlex.split(done.out.rpartition("there: ")[2])[1]).read_text()
    (setting,) = forked[-1].settings
    assert (setting["variant"], setting["method"]) == ("a", "none")
    assert set(setting["contracts_of_earlier_side"]["only"]) == {"queries/alone/plain", "tables/plain"}


def test_a_crash_is_sought_like_any_failure_and_another_crash_is_not_it(cli, project, toy, grid, forked):
    commits = [project.commit(toy(answer)) for answer in ("p", "p.absent", "1 / 0")]
    done = cli("bisect toy:Toy --json --bad HEAD --good HEAD~2 --repo", project.folder, "--grid", grid)
    assert (done.code, done.json["commit"], done.json["suspects"]) == (3, None, [commits[2], commits[1]])


def bisected(cli, project, grid, good, *more):
    return cli(f"bisect toy:Toy --json --bad HEAD --good {good} --repo", project.folder, "--grid", grid, *more)


def test_no_commit_is_blamed_where_the_good_end_does_not_repeat_itself(cli, project, toy, grid, forked):
    good = project.commit(toy("p + __import__('os').getpid()"))
    project.commit({"notes.txt": ""})
    done = bisected(cli, project, grid, good)
    assert (done.code, done.json["commit"]) == (3, None)
    assert "does not repeat itself" in done.json["doubt"]


@pytest.fixture
def scripted(project, monkeypatch):
    """Bisects five commits with no process. `status(commit's number, repeat, is_narrowed)` is that of one contract."""
    numbers = {project.commit({}): number for number in range(5)}
    fields = dict(method="none", measurements="contracts", contexts=1)
    whole = Setting(model="toy:Toy", data="diabetes", label="diabetes", **fields)
    monkeypatch.setattr(bisection, "only_these", lambda setting, *_: setting)

    def run(status, quality=None):
        class Scripted(Measurer):
            def __call__(self, side, job, repeat=0):
                found = status(numbers[side.commit.hash], repeat, job.settings is not None)
                statuses = {"tables/plain": "holds"} | ({"sought": found} if found else {})
                readings = {name: {"status": status} for name, status in statuses.items()}
                outcomes = [dict(name=name, status=status, detail="", **NO_GAP) for name, status in statuses.items()]
                result = Result(readings={"contracts": readings}, details={"contract_outcomes": outcomes})
                about = Weights(kind="none", description="")
                inputs = Inputs(weights=about, packages={}, platform="", context_digest="", options={"method": "none"})
                record = Record(model="toy:Toy", dataset="diabetes", context=0, inputs=inputs, result=result)
                return Measured(side.label, [SettingRun(whole, [record])], side=side)

        def referee(_, new):
            verdict = quality(numbers[new.side.commit.hash])
            return Quality([Score("regression", "loss", verdict, 0.0, (0.0, 0.0), verdict, 1)], 0.02, 1)

        repository, job = Repository.around(project.folder), Job(model="toy:Toy")
        found = bisection.bisect(repository, ("HEAD~4", "HEAD"), job, Scripted(), (), quality and referee)
        return found.doubt or (found.commit and numbers[found.commit.hash])

    return run


def test_an_answer_stands_only_if_the_commit_and_its_parent_repeat_it(scripted):
    def from_commit(first, repeated):
        return lambda number, repeat, _: "broken" if number >= (repeated if repeat else first) else "holds"

    assert scripted(from_commit(2, 2)) == 2
    assert "is good when it is measured again" in scripted(from_commit(2, 3))
    assert "is bad when it is measured again" in scripted(from_commit(2, 1))


def test_a_loss_of_quality_is_followed_and_a_commit_too_close_to_call_is_not_blamed(scripted):
    assert scripted(lambda *_: "holds", ["", "better", "no-worse", "worse", "worse"].__getitem__) == 3
    assert scripted(lambda *_: "holds", ["", "better", "undecided", "worse", "worse"].__getitem__) is None


def test_a_growth_of_counted_cost_is_followed(cli, project, toy, grid, forked):
    work = "[(t := __import__('torch')).ones(64, 64) @ t.ones(64, 64) for _ in range({})] and p"
    commits = [project.commit(toy(work.format(passes))) for passes in (1, 2, 2)]
    done = bisected(cli, project, grid, commits[0], "--only cost.flops_ratio")
    assert (done.code, done.json["commit"], done.json["broken"][0]["value"]) == (0, commits[1], 2)
    assert [setting["measurements"] for setting in forked[-1].settings] == [["counts"]]


def test_a_failure_that_needs_the_other_contracts_is_sought_among_them_all(scripted):
    assert scripted(lambda number, _, is_narrowed: "broken" if number >= 1 and not is_narrowed else "holds") == 1


@pytest.mark.parametrize("statuses", [[None, None, "broken"], [None, "holds", "broken"]])
def test_a_contract_that_older_commits_lack_is_followed(scripted, statuses):
    assert scripted(lambda number, *_: statuses[min(number, 2)]) == 2


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        ("v9", "main", "has no commit 'v9'"),
        ("main", "main", "the same commit"),
        ("main", "main~1", "swap them"),
        ("other", "main", "their merge base"),
        ("main~1", "main", "nothing fails on main against main~1"),
    ],
)
def test_ends_that_cannot_be_bisected_are_refused(cli, project, toy, grid, forked, good, bad, cause):
    project.commit(toy())
    project.git("branch", "other", project.git("commit-tree", "-p", "HEAD", "-m", "Aside", "HEAD^{tree}"))
    project.commit({"README": ""})
    done = cli(f"bisect toy:Toy --good {good} --bad {bad} --repo", project.folder, "--grid", grid)
    assert done.code == 2
    assert cause in done.err


def test_a_folder_that_is_no_repository_is_refused(cli, project):
    done = cli("bisect toy:Toy --good a --bad b --repo", project.folder / "gone")
    assert done.code == 2
    assert "cannot be read as a git repository" in done.err
