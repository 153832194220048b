"""`tfmcert bisect`, on a toy estimator."""

import pytest

from tfmcert.compare import bisection

ALONE, REORDERED = "contracts.queries/alone/plain", "contracts.queries/reordered/plain"
BUG = "p + 0.1 * (len(p) == 1)"


def test_the_first_bad_commit_is_found_past_crashes_and_an_interruption(cli, project, toy, grid, forked, monkeypatch):
    answers = ["p", "p + 0", "1 / 0", "(", "p * 1", BUG, f"{BUG} + 0.1 * (p[1:2] == p[2:3]).any()"]
    commits = [project.commit(toy(answer), f"::error::$(touch {step})") for step, answer in enumerate(answers)]
    project.write({"toy_parts.py": "unfinished work"})
    before, judge = project.state(), bisection._judged
    command = "bisect toy:Toy --bad main --good", commits[0], "--repo", project.folder, "--grid", grid

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(bisection, "_judged", interrupt)
    stopped = cli(*command)
    assert stopped.code == 130
    assert "the same command resumes" in stopped.err

    monkeypatch.setattr(bisection, "_judged", judge)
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
    (setting,) = forked[-1].settings
    assert (setting["variant"], setting["method"]) == ("a", "none")
    assert setting["only_contracts"] == ["queries/alone/plain", "tables/plain"]


def test_a_crash_is_sought_like_any_failure_and_another_crash_is_not_it(cli, project, toy, grid, forked):
    commits = [project.commit(toy(answer)) for answer in ("p", "p.absent", "1 / 0")]
    done = cli("bisect toy:Toy --json --bad HEAD --good HEAD~2 --repo", project.folder, "--grid", grid)
    assert (done.code, done.json["commit"], done.json["suspects"]) == (3, None, [commits[2], commits[1]])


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
