"""TabICL's routes, options and outputs, from the source of tabicl 2.2."""

import tempfile
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tfmcert.contracts import frames
from tfmcert.contracts.contract import Contract, Pair, Task, Variant
from tfmcert.contracts.families.state import leaves_settings
from tfmcert.contracts.profile import PROMISES, Profile
from tfmcert.contracts.readers import quantiles_by_keyword
from tfmcert.contracts.refusals import INPUTS
from tfmcert.contracts.use import Use

QUANTILES = partial(quantiles_by_keyword, keyword="alphas", output_type="quantiles")
UNSHUFFLED = dict(norm_methods="none", feat_shuffle_method="none")
# Fitting the default power transform takes longer than a miniature's prediction, so a preset's contracts alone do it.
DEFAULT = Variant(as_given=("norm_methods",))
CHEAP = dict(norm_methods="none")
FIVE = dict(CHEAP, n_estimators=5)


class KeptWeights:
    """Runs the package's loader once, and gives later estimators what it set."""

    def __init__(self) -> None:
        self.loaded: dict[str, Any] = {}

    def __call__(self, estimator: Any) -> AbstractContextManager[Any]:
        load = type(estimator)._load_model

        def load_once(model: Any) -> None:
            if not self.loaded:
                before = dict(vars(model))
                load(model)
                self.loaded = {name: value for name, value in vars(model).items() if before.get(name) is not value}
            vars(model).update(self.loaded)

        return mock.patch.object(type(estimator), "_load_model", load_once)


def output_types(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """Each output is the same alone as among the others; the median is the middle quantile, and the mean their mean."""
    model = use.fit(X, y)
    names = ["quantiles", "median", "raw_quantiles", "mean"]
    together = model.predict(Q, output_type=names)
    found = [*(together[name] for name in names), together["quantiles"][:, 4], together["raw_quantiles"].mean(axis=1)]
    expected = [*(model.predict(Q, output_type=name) for name in names), together["median"], together["mean"]]
    return np.column_stack(found), np.column_stack(expected)


def variance(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """With one member, the variance is that of the raw quantiles."""
    outputs = use.fit(X, y).predict(Q, output_type=["variance", "raw_quantiles"])
    return np.sqrt(np.abs(outputs["variance"])), outputs["raw_quantiles"].std(axis=1, ddof=1)


def saved(use: Use, X: Any, y: Any, Q: Any, **saving: bool) -> Pair:
    """An estimator that is saved and loaded gives the same answers."""
    model = use.fit(X, y)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.pkl"), **saving)
        assert [path.name for path in Path(folder).iterdir()] == ["model.pkl"], "saving left another file behind"
        return use.ask(type(model).load(Path(folder, "model.pkl")), Q), use.ask(model, Q)


def cache_switched_off(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """A fit without a cache does not use that of an earlier fit."""
    model = use.fit(X[::-1], y).set_params(kv_cache=False)
    model.fit(X, y)
    return use.ask(model, Q), use.usual(X, y, Q)


def profile(task: Task) -> Profile:
    uncached, cached = Variant(dict(kv_cache=False)), Variant(dict(CHEAP, kv_cache=True))
    five = Variant(dict(FIVE, kv_cache=False))
    options: dict[str, Any] = {
        "ensemble": Variant(as_given=("norm_methods", "n_estimators")),
        **{f"norm-{name}": dict(norm_methods=name) for name in ("quantile", "quantile_rtdl", "robust")},
        **{f"shuffle-{name}": dict(FIVE, feat_shuffle_method=name) for name in ("none", "shift", "random")},
        "outlier-threshold": dict(CHEAP, outlier_threshold=1.0),
        "seed": dict(CHEAP, random_state=0),
    }
    promises: dict[str, Any] = {promise: {} for promise in PROMISES}
    # With every rotation among its members, the ensemble is exactly symmetric under rotations.
    promises["column-order"] = dict(CHEAP, feat_shuffle_method="shift", n_estimators=4)
    sizes = {
        "long": Variant(CHEAP, size=dict(rows=1030)),
        "wide": Variant(CHEAP, size=dict(rows=24, columns=110)),
    }
    own = [
        Contract("memory/saved/weights", saved, (), {"save_model_weights": True}, Variant(CHEAP), reloads=True),
        Contract("memory/saved/cache-alone", saved, (), {"save_training_data": False}, cached),
        Contract("memory/leaves-settings/jobs", leaves_settings, variant=Variant(dict(CHEAP, n_jobs=1))),
        Contract(
            "routes/kv-cache/switched-off", cache_switched_off, (), {}, cached, Variant(dict(CHEAP, kv_cache=False))
        ),
    ]
    if task == "regression":
        own += [
            Contract("outputs/output-types/plain", output_types),
            Contract("outputs/output-types/kv-cache", output_types, variant=cached),
            Contract("outputs/variance", variance, variant=Variant(dict(n_estimators=1))),
        ]
    else:
        promises["column-order"] |= dict(class_shuffle_method="none")
        promises["class-order"] = dict(UNSHUFFLED, class_shuffle_method="shift", n_estimators=3)
        options |= {
            **{f"classes-{name}": dict(FIVE, class_shuffle_method=name) for name in ("none", "random", "latin")},
            "averaged-probabilities": dict(FIVE, average_logits=False, softmax_temperature=0.5),
            "temperature": dict(CHEAP, softmax_temperature=0.5),
        }
        sizes["ten-classes"] = Variant(CHEAP, size=dict(rows=60, classes=10))
        sizes["many-classes"] = Variant(five.options, size=dict(rows=80, classes=12))
    averaged = dict(FIVE, average_logits=False) if task == "classification" else FIVE
    return Profile(
        promises=promises,
        accepts=INPUTS.keys() - {"repeated", "retyped", "untyped", "jumbled", "invalid", "reordered", "mixing"},
        routes={
            "kv-cache": Variant(dict(kv_cache=True), like=uncached),
            "repr-cache": Variant(dict(CHEAP, kv_cache="repr"), like=Variant(dict(CHEAP, kv_cache=False))),
            "batches": Variant(dict(FIVE, kv_cache=False, batch_size=2), like=five),
            "one-batch": Variant(dict(FIVE, kv_cache=False, batch_size=None), like=five),
            "kv-batches": Variant(
                dict(averaged, kv_cache=True, batch_size=2), like=Variant(dict(averaged, kv_cache=False))
            ),
            "kv-mixed": Variant(dict(kv_cache=True), like=uncached, table=(frames.mixed, frames.missing_words)),
            "offloaded": Variant(dict(CHEAP, offload_mode="cpu"), like=Variant(CHEAP)),
        },
        options=options,
        sizes=sizes,
        presets={"default": DEFAULT},
        steady=Variant(dict(n_estimators=2, norm_methods=["none", "robust"], use_amp=False, use_fa3=False)),
        plainest=Variant(dict(n_estimators=1)),
        stable=True,
        many_queries=4200,
        quantiles=QUANTILES if task == "regression" else None,
        keep_weights=KeptWeights(),
        contracts=own,
    )
