"""Calls, and a recording of them as a program that needs no tfmcert.

A relation makes every call through a `Tape`. When it has failed it runs once more with a `Recorder`, which writes each
call down before making it. An argument is named if an earlier call returned it, and is otherwise written out.
"""

import base64
import dataclasses
import inspect
import keyword
import math
import pickle
import re
import sys
import textwrap
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from tfmcert.estimator import constructor_defaults, parameters

LEGIBLE = 600
"""An array of more cells is written compressed."""
LARGEST = 2**20
"""The bytes of the largest value that is written at all."""
ALIASES = {"numpy": "np", "pandas": "pd"}


class Tape:
    """Makes calls, and keeps nothing. `into` is the name that a recording would give the result."""

    records = False

    def given(self, into: str, value: Any, source: str = "") -> Any:
        return value

    def call(self, into: str, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    def method(self, into: str, owner: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return getattr(owner, name)(*arguments, **keywords)

    def write(self, template: str, *values: Any) -> None:
        """A line that only the recording runs, with a `{}` for each value."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Calls whose failure is another contract's business."""
        with suppress(Exception):
            yield


class Recorder(Tape):
    """Appends to a file, so that the recording survives a call that ends the process."""

    records = True

    def __init__(self, journal: Path) -> None:
        self._journal, self._indent = journal, ""
        self._names: dict[int, tuple[str, Any]] = {}
        self._taken: set[str] = set()
        self._defined: set[str] = set()

    def given(self, into: str, value: Any, source: str = "") -> Any:
        return self._bind(into, source or self.literal(value), lambda: value)

    def call(self, into: str, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        source = self.invocation(function, *arguments, **keywords)
        return self._bind(into, source, partial(function, *arguments, **keywords))

    def method(self, into: str, owner: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        source = f"{self.literal(owner)}.{name}({self.arguments(*arguments, **keywords)})"
        return self._bind(into, source, lambda: getattr(owner, name)(*arguments, **keywords))

    def write(self, template: str, *values: Any) -> None:
        self._append("line", self._indent + template.format(*map(self.literal, values)))

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self.write("with {}(Exception):", suppress)
        self._indent = "    "
        with suppress(Exception):
            yield
        self._indent = ""

    def define(self, source: str) -> None:
        if source not in self._defined:
            self._defined.add(source)
            self._append("import" if re.fullmatch(r"(import|from) .*", source) else "definition", source.strip())

    def _append(self, kind: str, text: str) -> None:
        with self._journal.open("a", encoding="utf-8") as journal:
            print(kind, text.encode("unicode_escape").decode(), file=journal)

    def _bind(self, into: str, source: str, compute: Callable[[], Any]) -> Any:
        numbered = (f"{into}_{number}" if number > 1 else into for number in range(1, 10**6))
        name = into and next(name for name in numbered if name not in self._taken)
        self._taken.add(name)
        self._append("line", f"{self._indent}{name} = {source}" if name else self._indent + source)
        value = compute()
        if name and not isinstance(value, bool | str | None):
            # The value is held, so that no later one gets its identity.
            self._names[id(value)] = name, value
            for index, item in enumerate(value if isinstance(value, tuple) else ()):
                self._names[id(item)] = f"{name}[{index}]", item
        return value

    def invocation(self, function: Any, /, *arguments: Any, **keywords: Any) -> str:
        if isinstance(function, partial):
            return self.invocation(function.func, *function.args, *arguments, **function.keywords | keywords)
        if isinstance(function, type):
            defaults = constructor_defaults(function)
            keywords = {name: value for name, value in keywords.items() if repr(defaults.get(name, ...)) != repr(value)}
        return f"{self.literal(function)}({self.arguments(*arguments, **keywords)})"

    def arguments(self, /, *arguments: Any, **keywords: Any) -> str:
        if not all(name.isidentifier() and not keyword.iskeyword(name) for name in keywords):
            return ", ".join([*map(self.literal, arguments), f"**{self.literal(keywords)}"])
        return ", ".join([*map(self.literal, arguments), *(f"{k}={self.literal(v)}" for k, v in keywords.items())])

    def literal(self, value: Any) -> str:
        if id(value) in self._names:
            return self._names[id(value)][0]
        match value:
            case Enum():
                return f"{self.literal(type(value))}({self.literal(value.value)})"
            case np.generic():
                return self.literal(value.item())
            case float() if not math.isfinite(value):
                return f"float('{value}')"
            case bool() | int() | float() | str() | None | slice() | range():
                return repr(value)
            case list() | tuple() if type(value) in (list, tuple):
                items = ", ".join(map(self.literal, value))
                return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            case dict() if type(value) is dict:
                return "{" + ", ".join(f"{self.literal(k)}: {self.literal(v)}" for k, v in value.items()) + "}"
            case np.ndarray() if value.dtype.kind in "biufU":
                return self._array(value)
            case pd.DataFrame():
                return self.invocation(pd.DataFrame, {name: value[name] for name in value})
            case pd.Series() if value.dtype.kind in "bif" and isinstance(value.dtype, np.dtype):
                return self._array(value.to_numpy())
            case pd.Series():
                cells = value.astype(str if value.dtype.kind == "M" else object).astype(object)
                cells = cells.where(value.notna(), None if value.dtype == "boolean" else math.nan)
                return self.invocation(pd.Series, cells.tolist(), dtype=str(value.dtype))
            case PurePath():
                return self.invocation(Path, str(value))
            case partial():
                return self.invocation(partial, value.func, *value.args, **value.keywords)
            case ModuleType():
                alias = ALIASES.get(value.__name__)
                self.define(f"import {value.__name__}" + (f" as {alias}" if alias else ""))
                return alias or value.__name__
            case FunctionType() if value.__module__.startswith("tfmcert."):
                return self._quoted(value)
        return self._by_name(value) or self._constructed(value) or self._pickled(value)

    def _array(self, array: Any) -> str:
        numpy = self.literal(np)
        if array.size > LEGIBLE and array.dtype.kind != "U":
            cells = f"{numpy}.frombuffer({self._bytes(array.tobytes())}, '{array.dtype.str}')"
            return f"{cells}.reshape{array.shape}.copy()"
        is_single = array.dtype == float and np.array_equal(array.astype(np.float32), array, equal_nan=True)
        shown = array.astype(np.float32) if is_single else array
        cells = np.array2string(shown, 110, separator=", ", threshold=sys.maxsize, formatter={"all": self._cell})
        cells = cells.replace("\n", "\n   ")
        return f"{numpy}.array({cells}, 'float32').astype(float)" if is_single else f"{numpy}.array({cells})"

    def _cell(self, cell: Any) -> str:
        return re.sub(r"^(-?)(nan|inf)$", r"\1np.\2", str(cell)) if isinstance(cell, np.floating) else repr(cell.item())

    def _bytes(self, data: bytes) -> str:
        packed = base64.b85encode(zlib.compress(data))
        return f"{self.literal(zlib)}.decompress({self.literal(base64)}.b85decode({packed!r}))"

    def _quoted(self, function: FunctionType) -> str:
        """One of our own small functions, with the globals that it reads."""
        source = textwrap.dedent(inspect.getsource(function))
        source = source[re.search(r"(?m)^def ", source).start() :]  # type: ignore[union-attr]
        if source not in self._defined:
            self.define("from __future__ import annotations")
            self.define(source)
            self._taken.add(function.__name__)
            for name in sorted(_names_in(function.__code__) & function.__globals__.keys()):
                if (written := self.literal(function.__globals__[name])) != name:
                    self.define(f"{name} = {written}")
        return function.__name__

    def _by_name(self, value: Any) -> str:
        """Anything that a module offers under its own name, from the shortest path that does."""
        name = str(value).rpartition(".")[2] if type(value).__name__ == "dtype" else getattr(value, "__name__", "")
        parts = (getattr(value, "__module__", None) or type(value).__module__).split(".")
        for home in (".".join(parts[: depth + 1]) for depth in range(len(parts))):
            if home != "__main__" and getattr(sys.modules.get(home), str(name), None) is value:
                if home in (*ALIASES, "torch", "copy") or (isinstance(value, BuiltinFunctionType) and "." not in home):
                    return str(name) if home == "builtins" else f"{self.literal(sys.modules[home])}.{name}"
                if home != "builtins":
                    self.define(f"from {home} import {name}")
                return str(name)
        return ""

    def _constructed(self, value: Any) -> str:
        if isinstance(value, type):
            return ""
        if dataclasses.is_dataclass(value):
            own = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
            return self.invocation(type(value), **own)
        with suppress(Exception):
            given = shallow_arguments(value)
            if hasattr(value, "fit") and repr(vars(type(value)(**given))) == repr(vars(value)):
                return self.invocation(type(value), **given)
        return ""

    def _pickled(self, value: Any) -> str:
        with suppress(Exception):
            if len(data := cloudpickle.dumps(value)) < LARGEST:
                name = re.sub(r"\W", "", getattr(value, "__name__", f"given_{type(value).__name__}"))
                self.given(name, value, f"{self.literal(pickle)}.loads({self._bytes(data)})")
                return self.literal(value)
        return "..."  # Nothing can be written for it, so the reader has to fill it in.


def shallow_arguments(estimator: Any) -> Mapping[str, Any]:
    """What its constructor was given, as far as it tells."""
    with suppress(AttributeError, TypeError):
        return dict(estimator.get_params(deep=False))
    return parameters(estimator)


def _names_in(code: CodeType) -> set[str]:
    """Without those that pytest adds when it rewrites an assertion."""
    return set(filter(str.isidentifier, code.co_names)).union(
        *(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


def program(journal: Path, title: str) -> str:
    entries: dict[str, list[str]] = {"import": [], "definition": [], "line": []}
    for entry in journal.read_text(encoding="utf-8").splitlines():
        kind, _, text = entry.partition(" ")
        entries[kind].append(text.encode().decode("unicode_escape"))
    imports = sorted(entries["import"], key=lambda line: ("__future__" not in line, line.startswith("from"), line))
    # Python looks for modules beside a script, and the estimator's may lie in the folder from which it is run.
    imports.insert(sum("__future__" in line for line in imports), 'import sys\n\nsys.path += [".", "src"]')
    head = "\n".join([f"# {' '.join(title.split())}", *imports])
    return "\n\n\n".join([head, *entries["definition"], "\n".join(entries["line"])]) + "\n"
