"""A virtual environment that lies over the user's own: it sees their packages, and pip writes only into it."""

import os
import shutil
import site
import sys
import sysconfig
import venv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from build import check_dependency

from tfmcert.runs.releases.programs import call


@dataclass(frozen=True)
class Overlay:
    folder: Path

    @classmethod
    def create(cls, folder: Path, code: Sequence[Path] = ()) -> "Overlay":
        """Imports look at what is installed here, then in `code`, then at the user's packages."""
        venv.create(folder, symlinks=os.name != "nt")
        overlay = cls(folder)
        # Paths are written as literals, since a line of this file that starts with `import` is run.
        lines = [f"import sys; sys.path.append({str(path)!a})" for path in (*code, *_python_path())]
        lines += [f"import site; site.addsitedir({str(path)!a})" for path in _site_folders()]
        (overlay.packages / "tfmcert-overlay.pth").write_text("\n".join(lines) + "\n")
        for settings in Path(sys.prefix).glob("pip.[ci]*"):  # The user's environment may name its own index.
            shutil.copy(settings, folder)
        return overlay

    @property
    def packages(self) -> Path:
        return self._path("purelib")

    @property
    def python(self) -> Path:
        return self._path("scripts") / "python"

    def _path(self, name: str) -> Path:
        return Path(sysconfig.get_path(name, "venv", {"base": str(self.folder)}))

    def call(
        self, cmd: Sequence[str | Path], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        """Run a program with this environment's own tools first on the path. `build` names the arguments."""
        path = os.pathsep.join([str(self._path("scripts")), *os.get_exec_path()])
        call(cmd, cwd, {"PATH": path, **(extra_environ or {})})

    def install(self, *arguments: str | Path) -> None:
        self.call([self.python, "-P", "-m", "pip", "install", "--no-user", "--disable-pip-version-check", *arguments])

    def provide(self, requirements: Iterable[str], beside: Iterable[str] = ()) -> None:
        """Install what the user's environment does not already satisfy, without replacing those `beside` them."""
        needed = sorted(requirements)
        if any(unmet for requirement in needed for unmet in check_dependency(requirement)):
            self.install("--", *needed, *beside)


def underlying() -> dict[str, list[str]]:
    """What every overlay inherits, for the cache's keys. A package's version is in the name of its metadata."""
    folders = [*_python_path(), *_site_folders()]
    contents = {str(f): sorted(path.name for path in f.glob("*.*-info")) for f in folders}
    return contents | {"order": [str(folder) for folder in folders], "python": [sys.executable, sys.version]}


def _python_path() -> list[Path]:
    return [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _site_folders() -> list[Path]:
    """In the order in which this interpreter searches them."""
    folders = {*site.getsitepackages(), site.getusersitepackages()}
    return [Path(entry) for entry in dict.fromkeys(sys.path) if entry in folders]
