"""A script that reproduces a failure without tfmcert. It quotes the very functions that the contract ran."""

import ast
import inspect
import math
import sys
import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tfmcert.contracts import tables
from tfmcert.contracts.contract import Contract, Outcome, Step, Variant
from tfmcert.contracts.judge import Judge
from tfmcert.contracts.subject import Subject, constructor_defaults, is_scikit_learn, parameters


def script(judge: Judge, contract: Contract, outcome: Outcome, source: str = "") -> str:
    """`source`, if given, defines `make(**options)`, which builds the estimator."""
    page, subject = _Page(), judge.subject
    body = [f"X, y, Q = {page.call(tables.plain, [], judge.size(contract))}"]
    body += [f"X, y, Q = {page.call(step.change, ['X, y, Q'], {})}" for step in contract.table]
    body += [f"found, expected = {page.call(contract.relation, ['X, y, Q'], contract.arguments)}"]
    tolerance = (outcome.tolerance or contract.floor) * judge.unit(contract)
    body += ["assert np.shape(found) == np.shape(expected) and np.isfinite(found).all(), found"]
    body += [f"np.testing.assert_allclose(found, expected, rtol=0, atol={tolerance:.2g})"]

    def make(name: str, variant: Variant) -> str:
        options = subject.options(variant)
        lines = f"return build({', '.join(page.keywords(options))})" if source else _build(page, subject, options)
        return f"def {name}():\n{textwrap.indent(lines, '    ')}"

    def ask(variant: Variant, queries: str = "Q") -> str:
        return page.call(contract.reader or subject.reader, ["model", queries], subject.call(variant))

    used, usual = page.used, contract.usual or contract.variant
    own = [make("make", contract.variant)] if used - {"usual"} or contract.usual is None else []
    if used & {"fit", "answer"}:
        own += ["def fit(X, y):\n    model = make()\n    model.fit(X, y)\n    return model"]
    if used & {"ask", "answer"}:
        own += [f"def ask(model, Q):\n    return {ask(contract.variant)}"]
    if "predict" in used:
        call = ", ".join(["Q", *page.keywords(subject.call(contract.variant))])
        own += [f"def predict(model, Q):\n    return model.predict({call})"]
    if "answer" in used:
        own += ["def answer(X, y, Q):\n    return ask(fit(X, y), Q)"]
    if "usual" in used:
        maker = "make" if contract.usual is None else "make_usual"
        own += [] if contract.usual is None else [make(maker, usual)]
        steps = f"model = {maker}()\n    model.fit(X.copy(), y.copy())\n    return {ask(usual, 'Q.copy()')}"
        own += [f"def usual(X, y, Q):\n    {steps}"]
    title = f"# {contract.name}: {contract.statement}".replace("\n", " ").replace("\r", " ")
    head = "\n".join([title, *sorted(page.imports, key=lambda line: (line.startswith("from"), line))])
    given = [source.replace("def make(", "def build(").replace("\n\n\n", "\n\n").strip()] if source else []
    return "\n\n".join([head, *given, *own, *page.definitions.values(), "\n".join(body)]) + "\n"


def statement_of(script: str) -> str:
    """The property that a script's contract states, from its first line."""
    return script.partition("\n")[0].partition(": ")[2]


class _Page:
    """Collects the imports and definitions that the expressions written on it need."""

    def __init__(self) -> None:
        self.imports = {"import numpy as np"}
        self.definitions: dict[str, str] = {}
        self.used: set[str] = set()

    def call(self, function: Callable[..., Any], arguments: list[str], keywords: Mapping[str, Any]) -> str:
        if isinstance(function, partial):
            return self.call(function.func, arguments, {**function.keywords, **keywords})
        return f"{self.value(function)}({', '.join([*arguments, *self.keywords(keywords)])})"

    def keywords(self, keywords: Mapping[str, Any]) -> list[str]:
        return [f"{name}={self.value(value)}" for name, value in keywords.items()]

    def value(self, value: Any) -> str:
        match value:
            case Step():
                return self.value(value.change)
            case partial():
                self.imports.add("from functools import partial")
                given = [*map(self.value, (value.func, *value.args)), *self.keywords(value.keywords)]
                return f"partial({', '.join(given)})"
            case float() if not math.isfinite(value):
                return f"float('{value}')"
            case np.random.Generator():  # The profiles' own are seeded with zero.
                return "np.random.default_rng(0)"
            case np.random.RandomState():
                return "np.random.RandomState(0)"
            case PurePath():
                return repr(str(value))
            case list() | tuple():
                items = "".join(f"{self.value(item)}, " for item in value)
                return f"[{items[:-2]}]" if isinstance(value, list) else f"({items[: -2 if len(value) > 1 else -1]})"
            case dict():
                return "{" + ", ".join(f"{key!r}: {self.value(item)}" for key, item in value.items()) + "}"
            case type() | FunctionType():
                return self._named(value)
        if hasattr(value, "fit"):
            return self.estimator(value)
        if type(value).__module__ == "torch":
            self.imports.add("import torch")
        try:
            return ast.unparse(ast.parse(repr(value), mode="eval")) if not hasattr(value, "__dict__") else "..."
        except SyntaxError:
            return "..."  # Nothing can be written for it, so the reader has to fill it in.

    def estimator(self, estimator: Any, arguments: Mapping[str, Any] | None = None) -> str:
        defaults = constructor_defaults(type(estimator))
        kept = getattr(estimator, "__dict__", {})
        private = {name: kept[f"_{name}"] for name in defaults if f"_{name}" in kept}
        arguments = private | parameters(estimator) if arguments is None else arguments
        chosen = {name: v for name, v in arguments.items() if name in defaults and repr(defaults[name]) != repr(v)}
        return self.call(type(estimator), [], chosen)

    def _named(self, value: Any) -> str:
        name, module = value.__name__, value.__module__
        importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is value
        if importable and not module.startswith("tfmcert."):
            self.imports.add(f"from {_public_home(value)} import {name}")
        elif name not in self.definitions:
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(value))) if name.isidentifier() else None
            except (OSError, TypeError, SyntaxError):
                tree = None
            if tree is None:
                return name if name.isidentifier() else "..."
            self._define(name, _Plain(self.used).visit(tree) if module.startswith("tfmcert.") else tree, module)
        return str(name)

    def _define(self, name: str, tree: ast.AST, module: str) -> None:
        self.definitions[name] = ""
        namespace = vars(sys.modules[module]) if module in sys.modules else {}
        for other in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & namespace.keys()):
            needed = namespace[other]
            if isinstance(needed, ModuleType):
                self.imports.add(f"import {needed.__name__}" + ("" if needed.__name__ == other else f" as {other}"))
            elif isinstance(needed, type | FunctionType):
                self._named(needed)
            elif not module.startswith("tfmcert.") and isinstance(needed, int | float | str | tuple | list | dict):
                self.definitions.setdefault(other, f"{other} = {self.value(needed)}")
        del self.definitions[name]  # It goes after what it needs, such as a base class.
        self.definitions[name] = ast.unparse(tree)


class _Plain(ast.NodeTransformer):
    """Drops annotations, decorators and docstrings, and turns `use.fit` into `fit`."""

    def __init__(self, used: set[str]) -> None:
        self.used = used

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list, node.returns = [], None
        node.args.args = [argument for argument in node.args.args if argument.arg != "use"]
        node.body = node.body[1:] if ast.get_docstring(node) else node.body
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id == "use":
            self.used.add(node.attr)
            return ast.Name(node.attr, ast.Load())
        return self.generic_visit(node)


def _build(page: _Page, subject: Subject, options: Mapping[str, Any]) -> str:
    if subject.profile.arguments:
        return f"return {page.estimator(subject.estimator, {**subject.parameters, **options})}"
    factory = subject.factory
    has_name = isinstance(factory, partial) or getattr(factory, "__name__", "").isidentifier()
    lines = [f"estimator = {page.value(factory) + '()' if has_name else page.estimator(subject.estimator)}"]
    if options:
        settable = is_scikit_learn(subject.estimator) and options.keys() <= subject.estimator.get_params().keys()
        setter = "estimator.set_params" if settable else "vars(estimator).update"
        lines.append(f"{setter}({', '.join(page.keywords(options))})")
    return "\n".join([*lines, "return estimator"])


def _public_home(value: Any) -> str:
    """The shortest module path from which the name can be imported."""
    parts = value.__module__.split(".")
    homes = (".".join(parts[: depth + 1]) for depth in range(len(parts)))
    return next(home for home in homes if getattr(sys.modules.get(home), value.__name__, None) is value)
