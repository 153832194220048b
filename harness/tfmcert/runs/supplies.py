"""Files that a grid names by path, sent to a cluster's workers in pieces. Nothing assumes a shared disk."""

import shutil
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.setting import Setting

PIECE = 64 * 2**20


def paths_of(setting: Setting) -> dict[str, str]:
    """The setting's keys that name something on this machine's disk."""
    keys = {"weights", *(name for name, option in catalogue().options.items() if option.path)}
    named = setting.model_dump(include=keys)
    return {key: path for key, path in named.items() if path and Path(path).is_absolute() and Path(path).exists()}


class Supplies:
    """Each file is kept open, so that a worker that joins later gets the same bytes as the first."""

    def __init__(self, settings: list[Setting], stack: ExitStack) -> None:
        self._run = f"tfmcert-{uuid.uuid4().hex}"
        self._paths = {setting.name: paths_of(setting) for setting in settings}
        self._files: dict[str, dict[str, IO[bytes]]] = {}
        for path in map(Path, dict.fromkeys(path for named in self._paths.values() for path in named.values())):
            inside = (file for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())
            self._files[str(path)] = {
                file.relative_to(path.parent).as_posix(): stack.enter_context(file.open("rb")) for file in inside
            }
        self._sent: dict[tuple[str, str], str] = {}

    def deliver(self, setting: Setting, client: Any, worker: str) -> Setting:
        """The setting with its paths as they are on that worker."""
        local = {key: self._send(path, client, worker) for key, path in self._paths[setting.name].items()}
        return setting.model_copy(update=local)

    def _send(self, path: str, client: Any, worker: str) -> str:
        if (worker, path) not in self._sent:
            home = f"{self._run}/{uuid.uuid4().hex}"
            for name, stream in self._files[path].items():
                stream.seek(0)
                piece = None
                while piece is None or len(piece) == PIECE:
                    piece = stream.read(PIECE)
                    folder = client.run(_append, f"{home}/{name}", piece, workers=[worker])[worker]
                    self._sent[worker, path] = f"{folder}/{home}/{Path(path).name}"
        return self._sent.get((worker, path), path)

    def forget(self, worker: str) -> None:
        self._sent = {key: path for key, path in self._sent.items() if key[0] != worker}

    def clear(self, client: Any) -> None:
        client.run(_remove, self._run, on_error="ignore")


def _append(name: str, piece: bytes, dask_worker: Any) -> str:
    path = Path(dask_worker.local_directory, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as stream:
        stream.write(piece)
    return str(dask_worker.local_directory)


def _remove(name: str, dask_worker: Any) -> None:
    shutil.rmtree(Path(dask_worker.local_directory, name), ignore_errors=True)
