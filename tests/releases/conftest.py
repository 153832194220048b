import multiprocessing
import os
import site
import subprocess
import sys
import sysconfig
import zipfile
from importlib import import_module, metadata
from pathlib import Path

import pytest
import torch

from tfmcert.compare import inside
from tfmcert.compare.environments import Overlay
from tfmcert.compare.jobs import JOB, Job
from tfmcert.compare.programs import Interpreter
from tfmcert.compare.quality import Referee
from tfmcert.measure.catalogue import catalogue
from tfmcert.provenance import code
from tfmcert.provenance.origins import version_of

SHARED_VERSIONS = {name: metadata.version(name) for name in ("tfmcert", *code.NUMERICS)}


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """The folder that stands in for the package index. Git and the cache are the test's own too."""
    folder = tmp_path / "index"
    folder.mkdir()
    settings = dict(PIP_NO_INDEX="1", PIP_FIND_LINKS=folder, PIP_CONFIG_FILE=os.devnull, GIT_CONFIG_GLOBAL=os.devnull)
    for name, value in (settings | {"TFMCERT_CACHE": tmp_path / "cache"}).items():
        monkeypatch.setenv(name, str(value))
    return folder


@pytest.fixture
def publish(index):
    def write(name, version, files=None, requires=()):
        about = f"{name}-{version}.dist-info"
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        files = (files or {f"{name}.py": f"VERSION = {version!r}"}) | {
            f"{about}/METADATA": "\n".join([*fields, *(f"Requires-Dist: {line}" for line in requires)]),
            f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        }
        path = index / f"{name}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for file, text in files.items():
                wheel.writestr(file, text)
            wheel.writestr(f"{about}/RECORD", "".join(f"{file},,\n" for file in [*files, f"{about}/RECORD"]))
        return path

    return write


class Project:
    """A user's folder, which becomes a git repository at its first commit."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True)

    def write(self, files):
        for name, text in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)

    def git(self, *arguments):
        author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        return subprocess.check_output(["git", *author, *arguments], cwd=self.folder, text=True).strip()

    def commit(self, files, subject="Change something"):
        if not (self.folder / ".git").exists():
            self.git("init", "--quiet", "--initial-branch=main")
        self.write(files)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def state(self):
        """Every path, those of .git too, with its bytes."""
        return {path: path.is_file() and path.read_bytes() for path in Path(self.folder).rglob("*")}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my model@home")


@pytest.fixture
def another_project(tmp_path):
    return Project(tmp_path / "another")


MODEL = """
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from toy_parts import answer


class Toy(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.X_, self.y_ = np.array(X, dtype=float), np.array(y, dtype=float)
        self.n_features_in_ = self.X_.shape[1]
        return self

    def predict(self, X):
        X = np.array(X, dtype=float)
        weights = 1 / (1 + np.square(X[:, None] - self.X_).sum(-1))
        return answer(weights @ self.y_ / weights.sum(1))
"""
GRID = """
models = ["toy:Toy"]
datasets = ["diabetes"]
contexts = 1
rows = 24
method = "none"
measurements = ["contracts"]
only_contracts = ["tables/plain", "queries/alone/plain", "queries/reordered/plain"]
"""


@pytest.fixture
def toy():
    """The files of a small estimator, whose predictions `p` pass through an expression in another module."""
    return lambda answer="p": {"toy.py": MODEL, "toy_parts.py": f"import numpy as np\ndef answer(p): return {answer}"}


@pytest.fixture
def grid(tmp_path):
    (tmp_path / "grid.toml").write_text(GRID)
    return tmp_path / "grid.toml"


@pytest.fixture
def forked(monkeypatch):
    """Measures sides in forks of this process, which saves importing torch for each. Lists the jobs that it ran."""
    jobs = []
    # Each fork would otherwise spend most of its time on these imports, and on listing torch's dependencies.
    for module in "tfmcert.models.profiles.checking", "torch._dynamo", "sklearn.datasets":
        import_module(module)
    catalogue()
    monkeypatch.setattr(code._Walk, "require", lambda *_: None)
    monkeypatch.setattr(code, "version_of", lambda name: SHARED_VERSIONS.get(name) or version_of(name))

    def enter(interpreter, desk, folder):
        os.chdir(interpreter.folder)
        torch.set_num_threads(1)  # A fork has none of its parent's threads.
        sys.dont_write_bytecode = True
        own = Overlay(interpreter.python.parents[1]).packages
        inherited, sys.path[:] = sys.path[:], []
        site.addsitedir(str(own))
        sys.path[:] = [sysconfig.get_path("stdlib"), *sys.path, *inherited]
        code._FOLLOWED.clear()
        inside.measure(desk, folder)

    def run(interpreter, module, desk, folder, **_):
        jobs.append(Job.model_validate_json((desk / JOB).read_text()))
        process = multiprocessing.get_context("fork").Process(target=enter, args=(interpreter, desk, folder))
        process.start()
        process.join()

    monkeypatch.setattr(Interpreter, "run", run)
    monkeypatch.setattr(Referee, "glance", lambda *_: None)  # It would start two processes, and decides nothing.
    return jobs
