"""What a side names, and the copy that is made of a user's code."""

import shutil

import pytest

from tfmcert.compare import snapshots
from tfmcert.compare.sides import Checkout, Checkpoint, Release, Revision, parse_side
from tfmcert.errors import InputError, UnavailableError


def files_of(side):
    copy = snapshots.snapshot(parse_side(str(side)))
    files = {path.relative_to(copy): path for path in copy.rglob("*") if path.is_file()}
    return {name.as_posix(): path.read_text() for name, path in files.items() if ".git" not in name.parts}


def test_each_kind_of_side_is_told_apart(project, monkeypatch):
    first = project.commit({"model.py": "", "tabfm/model.safetensors": "", "a.ckpt": "", "a-1-py3-none-any.whl": ""})
    project.commit({})
    monkeypatch.chdir(project.folder)
    kinds = {
        Release: ["tabicl==2.1.1", "tabicl[shap]>=2", "tabfm@git+https://example.invalid/a@v1", "a-1-py3-none-any.whl"],
        Checkout: [".", str(project.folder)],
        Revision: [".@main", f"{project.folder}@HEAD@{{1}}"],
        Checkpoint: ["a.ckpt", "tabfm", "miniature", "random:3"],
    }
    for kind, texts in kinds.items():
        assert [type(parse_side(text)) for text in texts] == [kind] * len(texts)
    assert parse_side(f"{project.folder}@HEAD@{{1}}").commit.hash == first


@pytest.mark.parametrize(
    "text", ["", "old-checkout", "gone@main", "gone.ckpt", "--target=here", "x" * 5000, "~nobody7/x"]
)
def test_a_mistyped_path_is_never_taken_for_a_package(text):
    with pytest.raises(InputError, match="give a requirement"):
        parse_side(text)


@pytest.mark.parametrize("ref", ["v9", "", "--output=x", "HEAD:model.py", "^HEAD", "HEAD~1..HEAD", "$(touch x)"])
def test_a_ref_must_be_one_commit(project, ref):
    project.commit({"model.py": ""})
    project.commit({})
    before = project.state()
    with pytest.raises(InputError, match="give a tag, branch or hash"):
        parse_side(f"{project.folder}@{ref}")
    assert project.state() == before


def test_a_checkout_is_copied_with_its_edits_and_left_as_it_was(project, monkeypatch):
    committed = {".gitignore": "*.log", "edited.py": "1", "deleted.py": "1", "staged.py": "1", "was/a folder.py": "1"}
    project.commit(committed)
    project.write({"staged.py": "2"})
    project.git("add", "staged.py")
    project.git("mv", "was", "is")
    project.write({"edited.py": "2", "deleted.py": None, "né.py": "2", "was": "2", "run.log": ""})
    project.write({"env/pyvenv.cfg": "", "env/lib/torch.py": ""})
    before = project.state()
    monkeypatch.setenv("GIT_INDEX_FILE", str(project.folder / ".git/index"))  # As inside a git hook.

    changed = dict.fromkeys(["edited.py", "staged.py", "né.py", "was"], "2")
    assert files_of(project.folder) == {".gitignore": "*.log", "is/a folder.py": "1", **changed}
    assert files_of(f"{project.folder}@HEAD") == committed
    assert project.state() == before
    project.write({"edited.py": "3"})
    assert files_of(project.folder)["edited.py"] == "3"


def test_a_folder_inside_a_repository_is_a_side_of_its_own(project):
    project.commit({".gitignore": "old/", "packages/model/a.py": "1", "other.py": ""})
    project.write({"packages/model/a.py": "2", "old/a.py": "0", "old/build/lib/a.py": "stale"})
    assert files_of(project.folder / "packages/model@HEAD") == {"a.py": "1"}
    assert files_of(project.folder / "packages/model") == {"a.py": "2"}
    assert files_of(project.folder / "old") == {"a.py": "0"}


def test_a_submodule_is_at_the_commit_that_the_side_pins(project, another_project):
    another_project.commit({"layer.py": "1"})
    project.commit({})
    project.git("-c", "protocol.file.allow=always", "submodule", "--quiet", "add", another_project.folder, "layers")
    project.commit({})
    project.write({"layers/layer.py": "2"})
    assert files_of(f"{project.folder}@HEAD")["layers/layer.py"] == "1"
    assert files_of(project.folder)["layers/layer.py"] == "2"


def test_shallow_and_bare_clones_and_worktrees_serve(project, tmp_path):
    for version in "123":
        project.commit({"a.py": version})
    project.git("clone", "--quiet", "--depth=2", project.folder.as_uri(), tmp_path / "shallow")
    project.git("clone", "--quiet", "--bare", ".", tmp_path / "bare")
    project.git("worktree", "add", "--quiet", "--detach", tmp_path / "linked")
    for kind in ("shallow", "bare", "linked"):
        assert files_of(f"{tmp_path / kind}@HEAD~1") == {"a.py": "2"}
    with pytest.raises(InputError, match="shallow clone"):
        parse_side(f"{tmp_path / 'shallow'}@HEAD~2")


def test_too_much_that_git_does_not_ignore_is_refused(project):
    project.commit({"a.py": ""})
    with (project.folder / "table.csv").open("wb") as sparse:
        sparse.truncate(snapshots.MAX_BYTES + 1)
    with pytest.raises(InputError, match="neither committed nor ignored"):
        files_of(project.folder)


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_git_status_hides_is_copied(project, flag):
    project.commit({"a.py": "1"})
    project.git("update-index", flag, "a.py")
    project.write({"a.py": "2"})
    assert project.git("status", "--porcelain") == ""
    assert files_of(project.folder) == {"a.py": "2"}


def test_nothing_is_written_through_a_link_that_replaced_a_folder(project, another_project):
    project.commit({"layers/a.py": "1", "b.py": ""})
    another_project.write({"a.py": "2"})
    shutil.rmtree(project.folder / "layers")
    (project.folder / "layers").symlink_to(another_project.folder)
    assert (snapshots.snapshot(parse_side(str(project.folder))) / "layers").is_symlink()


@pytest.mark.parametrize("omitted", ["blob:none", "tree:0"])
def test_a_partial_clone_gives_the_whole_commit_or_an_error(project, another_project, omitted):
    for version in "123":
        project.commit({"a.py": version, "b.py": "same"})
    project.git("config", "uploadpack.allowFilter", "true")
    project.git("clone", "--quiet", f"--filter={omitted}", project.folder.as_uri(), another_project.folder)
    before = another_project.state()
    assert files_of(f"{another_project.folder}@HEAD~1") == {"a.py": "2", "b.py": "same"}
    shutil.rmtree(project.folder)
    with pytest.raises(UnavailableError):
        files_of(f"{another_project.folder}@HEAD~2")
    assert another_project.state() == before


def gaps_of(side):
    return " ".join(snapshots.gaps(snapshots.snapshot(parse_side(side))))


def test_a_submodule_that_is_not_initialized_is_named_until_it_is(project, another_project):
    another_project.commit({"layer.py": "1"})
    project.commit({})
    project.git("-c", "protocol.file.allow=always", "submodule", "--quiet", "add", another_project.folder, "layers")
    project.commit({})
    project.git("submodule", "--quiet", "deinit", "layers")
    assert "the submodule layers is empty" in gaps_of(f"{project.folder}@HEAD")
    project.git("submodule", "--quiet", "update", "--init")
    assert not gaps_of(f"{project.folder}@HEAD")


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs Git LFS")
def test_a_large_file_that_was_never_fetched_stops_nothing(project, another_project, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    project.git("lfs", "install", "--skip-repo")
    project.commit({".gitattributes": "*.bin filter=lfs -text", "a.py": "1", "weights.bin": "large"})
    with monkeypatch.context() as patch:
        patch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
        project.git("clone", "--quiet", project.folder.as_uri(), another_project.folder)
    side = f"{another_project.folder}@HEAD"
    assert "weights.bin is only a Git LFS pointer" in gaps_of(side)
    another_project.git("lfs", "fetch")
    assert (files_of(side)["weights.bin"], gaps_of(side)) == ("large", "")
