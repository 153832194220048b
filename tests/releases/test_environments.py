"""Sides are installed by the real pip, from a folder of tiny wheels."""

import zipfile

import pytest

from tfmcert.compare import cache
from tfmcert.compare.environments import environment_for, requirements_differ
from tfmcert.compare.programs import call
from tfmcert.compare.sides import parse_side
from tfmcert.errors import UnavailableError


def install(side):
    return environment_for(parse_side(str(side)))


def printed(environment, code):
    return call([environment.overlay.python, "-P", "-c", code]).strip()


def test_only_what_the_user_lacks_is_installed_and_only_once(publish, index, tmp_path, monkeypatch):
    users = tmp_path / "users"
    for wheel in publish("toy", "1.0", {"toy.py": "VERSION = 'edited'"}), publish("pinned", "2.0"):
        zipfile.ZipFile(wheel).extractall(users)
    before = sorted(users.rglob("*"))
    monkeypatch.setenv("PYTHONPATH", str(users))
    monkeypatch.setenv("PIP_TARGET", str(users))
    monkeypatch.syspath_prepend(users)
    for name, version in ("pinned", "1.0"), ("plots", "1.0"), ("torch", "99"):
        publish(name, version)
    extras = ["toy[plot]; extra == 'all'", "plots; extra == 'plot'", "absent; extra == 'test'"]
    publish("toy", "1.0", requires=["torch>=2", "pinned<2", *extras])

    environment = install("toy[all]==1.0")
    assert environment.added == {"toy": "1.0", "pinned": "1.0", "plots": "1.0"}
    assert printed(environment, "import toy, pinned, tfmcert; print(toy.VERSION, pinned.VERSION)") == "1.0 1.0"
    assert sorted(users.rglob("*")) == before

    for wheel in index.iterdir():
        wheel.unlink()
    assert install("toy[all]==1.0").overlay == environment.overlay


def test_a_package_is_built_without_litter_by_the_users_own_tools(project):
    settings = "[project]\nname = 'toy'\nversion = '1.5'\ndependencies = ['torch']"
    project.commit({"pyproject.toml": settings, "src/toy/__init__.py": "STATE = 'committed'"})
    project.write({"src/toy/__init__.py": "STATE = 'edited'"})
    before = project.state()
    environment = install(project.folder)
    assert environment.added == {"toy": "1.5"}
    assert printed(environment, "import toy; print(toy.STATE)") == "edited"
    assert project.state() == before


@pytest.mark.parametrize("layout", ["", "src/"])
def test_a_plain_folder_needs_no_build(project, layout):
    project.write(
        {"pyproject.toml": "[tool.ruff]", f"{layout}toy.py": "from parts import N", f"{layout}parts.py": "N = 3"}
    )
    assert printed(install(project.folder), "import toy; print(toy.N)") == "3"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"pyproject.toml": "[project"}, "pyproject.toml cannot be read"),
        (
            {
                "pyproject.toml": "[build-system]\nrequires = []\nbuild-backend = 'own'\nbackend-path = ['.']",
                "own.py": "def build_wheel(*arguments): raise OSError('no compiler')",
            },
            "does not build: OSError: no compiler",
        ),
        ({"tabpfn/__init__.py": ""}, "telemetry"),
    ],
)
def test_a_checkout_that_cannot_be_installed_says_why(project, files, cause):
    project.write(files)
    with pytest.raises(UnavailableError, match=cause):
        install(project.folder)


def test_a_tabpfn_with_telemetry_is_not_installed(publish):
    publish("tabpfn", "8.0.8")
    with pytest.raises(UnavailableError, match=r"tabpfn 8\.0\.8.*telemetry"):
        install("TabPFN<8.1")
    assert not (cache.root() / "environments").exists()


def test_work_that_was_interrupted_is_done_again_from_nothing():
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.made_once("things", 1, interrupted)
    folder = cache.made_once("things", 1, lambda folder: (folder / "whole").touch())
    assert cache.made_once("things", 1, interrupted) == folder
    assert [path.name for path in folder.iterdir()] == ["whole"]


def test_a_dependency_by_url_is_installed_though_the_user_has_its_version(publish, tmp_path, monkeypatch):
    zipfile.ZipFile(publish("layers", "1.0", {"layers.py": "CODE = 'users'"})).extractall(tmp_path / "users")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "users"))
    monkeypatch.syspath_prepend(tmp_path / "users")
    linked = publish("layers", "1.0", {"layers.py": "CODE = 'linked'"})
    publish("toy", "1.0", requires=[f"layers @ {linked.as_uri()}"])
    assert printed(install("toy==1.0"), "import layers; print(layers.CODE)") == "linked"


def test_commits_get_their_own_requirements_where_those_differ(publish, project):
    publish("layers", "1.0")
    texts = "layers==1.0", "# Pinned.\nlayers==1.0  # For now.", "layers==2.0"
    sides = [parse_side(f"{project.folder}@{project.commit({'requirements.txt': text})}") for text in texts]
    assert [requirements_differ(sides[:2]), requirements_differ(sides[1:])] == [False, True]
    assert environment_for(sides[1]).added == {}
    assert environment_for(sides[1], own_requirements=True).added == {"layers": "1.0"}
