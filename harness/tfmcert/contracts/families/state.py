"""No memory of the process: an estimator neither depends on its global state nor changes it."""

import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import SkipTest

import numpy as np
import sklearn

from tfmcert.contracts import frames, tables
from tfmcert.contracts.ambient import put_back, seed_everything, settings
from tfmcert.contracts.contract import Contract, Pair
from tfmcert.contracts.families.tables import repeatable
from tfmcert.contracts.subject import Subject, is_scikit_learn
from tfmcert.contracts.use import Use


def draws() -> dict[str, float]:
    found = {"random": random.random(), "NumPy": np.random.random()}
    return found | ({"torch": sys.modules["torch"].rand(()).item()} if "torch" in sys.modules else {})


def does_not_reseed(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """The caller's random numbers are not reset by a fit or a prediction."""
    after = []
    for seed in (1, 2):
        seed_everything(seed)
        use.ask(use.fit(X, y), Q)
        after.append(draws())
    reseeded = [name for name, value in after[0].items() if value == after[1][name]]
    assert not reseeded, f"it seeds the global generator of {' and '.join(reseeded)}"
    return 0.0, 0.0


def leaves_settings(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """The process's settings are the same after a fit and a prediction."""
    before = settings()
    use.usual(X, y, Q)  # The first use may import modules, which set things of their own.
    put_back(before)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(2)
    warnings.simplefilter("default")
    before, filters = settings(), list(warnings.filters)
    found = use.answer(X, y, Q)
    changed = put_back(before) + ["the warning filters"] * (warnings.filters != filters)
    assert not changed, f"it changes {', '.join(changed)}"
    return found, found


def leaves_parameters(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """A fit and a prediction leave the estimator's own parameters as they were given."""
    model = use.make()
    plain_types = (bool, int, float, str, list, tuple, dict, type(None))
    before = {name: repr(value) for name, value in model.get_params().items() if isinstance(value, plain_types)}
    model.fit(X, y)
    found = use.ask(model, Q)
    changed = [name for name, value in model.get_params().items() if before.get(name, repr(value)) != repr(value)]
    assert not changed, f"it changes its parameter {', '.join(changed)}"
    return found, found


def pandas_output(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """The answers are the same when scikit-learn's transformers are set to return data frames."""
    expected = use.usual(X, y, Q)
    with sklearn.config_context(transform_output="pandas"):
        return use.answer(X, y, Q), expected


def torch_setting(use: Use, X: Any, y: Any, Q: Any, setter: str, value: Any) -> Pair:
    """The answers are the same under another global setting of torch."""
    expected = use.usual(X, y, Q)
    if not (torch := sys.modules.get("torch")):
        raise SkipTest("it does not use torch")
    getattr(torch, setter)(getattr(torch, value) if isinstance(value, str) else value)
    return use.answer(X, y, Q), expected


def contracts(subject: Subject) -> Iterator[Contract]:
    yield Contract("memory/global-seed/plain", repeatable, reader=subject.full_reader, rounding="none", reloads=True)
    yield Contract("memory/global-seed/missing", repeatable, (tables.missing,), rounding="none")
    yield Contract("memory/global-seed/mixed", repeatable, (tables.duplicates, frames.mixed), rounding="none")
    yield Contract("memory/does-not-reseed", does_not_reseed, reloads=True)
    yield Contract("memory/leaves-settings", leaves_settings, reloads=True)
    if is_scikit_learn(subject.estimator):
        yield Contract("memory/leaves-parameters", leaves_parameters)
    other = frozenset({"settings"})
    yield Contract("memory/pandas-output", pandas_output, needs=other)
    if "settings" in subject.profile.accepts:
        for name, setter, value in (
            ("float64-default", "set_default_dtype", "float64"),
            ("threads", "set_num_threads", 3),
        ):
            yield Contract(
                f"memory/{name}", torch_setting, arguments={"setter": setter, "value": value}, needs=other, reloads=True
            )
