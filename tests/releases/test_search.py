"""The search through git's history, with marks read straight from the commits."""

from tfmcert.compare.bisection import first_bad
from tfmcert.compare.repository import Repository


def search(project, good, skipped=()):
    repository, tried = Repository.around(project.folder), []

    def mark(commit, suspects):
        tried.append(commit.hash)
        if commit.hash in skipped:
            return "skip"
        return "bad" if "bug" in project.git("ls-tree", "--name-only", commit.hash) else "good"

    found = first_bad(repository, repository.commit(good), repository.commit("HEAD"), mark)
    return [commit.hash for commit in found], tried


def test_a_fault_that_came_by_a_merge_is_found_on_its_branch(project):
    older = project.commit({"a": ""})
    good = project.commit({})
    project.git("switch", "--quiet", "--create", "feature", older)
    commits = [project.commit({"bug": ""} if step == 3 else {f"file{step}": ""}) for step in range(12)]
    project.git("switch", "--quiet", "main")
    project.git("merge", "--quiet", "--no-edit", "feature")
    before = project.state()
    found, tried = search(project, good)
    assert found == [commits[3]]
    assert len(tried) <= 4
    assert project.state() == before


def test_skipped_commits_stay_suspects_only_next_to_the_fault(project):
    commits = [project.commit({"bug": ""} if step == 6 else {}) for step in range(8)]
    assert search(project, commits[0], skipped=commits[2:5])[0] == [commits[6]]
    assert search(project, commits[0], skipped=commits[5:7])[0] == commits[:4:-1]


def test_neighbours_need_no_search(project):
    good, bad = project.commit({}), project.commit({"bug": ""})
    assert search(project, good) == ([bad], [])
