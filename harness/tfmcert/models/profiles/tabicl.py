"""What TabICL's signature does not say, from the source of tabicl 2.2."""

from pathlib import Path
from typing import Any

import numpy as np

from tfmcert.contracts.case import Pair, Variant
from tfmcert.contracts.inspections import inspection
from tfmcert.contracts.profile import PROMISES, Profile
from tfmcert.contracts.refusals import INPUTS
from tfmcert.contracts.relations import load_by_method, save_by_method
from tfmcert.estimator import Task, constructor_defaults
from tfmcert.models.weights import miniature_path


def output_types(model: Any, Q: Any) -> Pair:
    """Each output is the same alone as among the others; the median is the middle quantile, and the mean their mean."""
    together = model.predict(Q, output_type=["quantiles", "median", "raw_quantiles", "mean"])
    found = [together["median"], together["mean"], together["quantiles"][:, 4], together["raw_quantiles"].mean(axis=1)]
    alone = [model.predict(Q, output_type=name) for name in ("median", "mean")]
    return np.stack(found), np.stack(alone + alone)


def variance(model: Any, Q: Any) -> Pair:
    """With one member, the variance is that of the raw quantiles."""
    outputs = model.predict(Q, output_type=["variance", "raw_quantiles"])
    return np.sqrt(np.abs(outputs["variance"])), outputs["raw_quantiles"].std(axis=1, ddof=1)


def save_with_weights(model: Any, path: Path) -> None:
    model.save(path, save_model_weights=True, save_training_data=not model.kv_cache)
    assert list(path.parent.iterdir()) == [path], "saving left another file behind"


def fine_tuning(arguments: Any, role: str) -> tuple[type, dict[str, Any]]:
    import tabicl

    if (kind := getattr(tabicl, f"FinetunedTabICL{role}", None)) is None:
        raise ImportError("this release does not fine-tune")
    shared = {name: value for name, value in arguments.items() if name in constructor_defaults(kind)}
    members = {f"n_estimators_{stage}": 2 for stage in ("finetune", "validation", "inference")}
    return kind, shared | members | dict(epochs=1, amp=False)


def profile(estimator: Any, task: Task) -> Profile:
    is_regression, unshuffled = task == "regression", dict(norm_methods="none", feat_shuffle_method="none")
    role, other_task = ("Regressor", "classification") if is_regression else ("Classifier", "regression")
    promises: dict[str, Any] = {promise: {} for promise in PROMISES}
    # With every rotation among its members, the ensemble is exactly symmetric under rotations.
    rotated = dict(norm_methods="none", feat_shuffle_method="shift", n_estimators=4)
    promises["column-order"] = rotated if is_regression else rotated | dict(class_shuffle_method="none")
    promises["class-order"] = dict(unshuffled, class_shuffle_method="shift", n_estimators=3)
    outputs = [
        inspection("output-types", output_types, most_rows=3, cost=3, general=True),
        inspection("variance", variance, implies=("n_estimators=1",), plan="alone"),
    ]
    return Profile(
        promises=promises,
        exceptions={"feature-scale": ["fine-tuned"], "label-shift": ["fine-tuned"], "label-scale": ["fine-tuned"]},
        accepts=INPUTS.keys()
        - {"repeated", "retyped", "untyped", "jumbled", "invalid", "reordered", "mixing", "durations"},
        routes={"kv-cache": dict(kv_cache=True)},
        options={
            "ensemble": Variant(as_given=("n_estimators",), learns=True, crossed=False),
            "norm-robust": Variant(dict(norm_methods="robust"), learns=True),
            "shuffle-none": Variant(dict(feat_shuffle_method="none"), learns=True),
            "fine-tuned": Variant(build=lambda arguments: fine_tuning(arguments, role), learns=True, cost=6),
        },
        values={"outlier_threshold": [1.5]},
        left_out={"inference_config*": "it is about memory on a GPU"},
        wrong_weights={"other-task": dict(model_path=str(miniature_path("tabicl-v2", other_task)))},  # type: ignore[arg-type]
        sizes={
            "long": dict(rows=1030),
            "wide": dict(rows=24, columns=110),
            "ten-classes": dict(rows=60, classes=10),
            "many-classes": dict(rows=80, classes=12),
        },
        steady=Variant(dict(n_estimators=2, norm_methods=["none", "robust"], use_amp=False, use_fa3=False)),
        plainest=Variant(dict(n_estimators=1)),
        stable=True,
        many_queries=4200,
        saving={"plain": (save_by_method, load_by_method), "weights": (save_with_weights, load_by_method)},
        contracts=outputs if is_regression else (),
    )
