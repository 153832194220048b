"""What TabDPT's signature does not say, from the source of tabdpt 1.2. Its ensemble is an argument of `predict`."""

from typing import Any

import numpy as np

from tfmcert.contracts.case import Pair, Variant
from tfmcert.contracts.inspections import inspection
from tfmcert.contracts.profile import Profile
from tfmcert.estimator import Task, parameters

PROMISES = "label-shift label-scale feature-shift feature-scale context-order idle-columns constant-labels every-label"


def arguments(estimator: Any) -> dict[str, Any]:
    """It keeps two of them under other names, so it cannot be cloned."""
    kept = {name: value for name, value in parameters(estimator).items() if name != "mode"}
    return kept | {"model_weight_path": estimator.path, "clip_sigma": estimator.model.clip_sigma}


def ensemble_probabilities(model: Any, Q: Any, **call: Any) -> Any:
    """`predict_proba` is one member; this is what `predict` takes its class from."""
    return np.array(model.ensemble_predict_proba(Q, **call), dtype=float)


def logits(model: Any, Q: Any) -> Pair:
    """The probabilities are the softmax of the logits over the temperature."""
    weights = np.exp(model.predict_proba(Q, return_logits=True, seed=0) / 0.5)
    return model.predict_proba(Q, temperature=0.5, seed=0), weights / weights.sum(axis=1, keepdims=True)


def profile(estimator: Any, task: Task) -> Profile:
    retrieval = dict(context_reduction="retrieval")
    return Profile(
        promises=[*PROMISES.split(), "half-precision"],
        exceptions={"feature-scale": ["normalizer=*"], "label-shift": [], "label-scale": []},
        accepts=("unusual", "featureless", "classes", "missing", "settings"),
        routes={"whole-context": Variant(call=dict(context_size=10**5))},
        options={"ensemble": Variant(as_given=("n_ensembles",), learns=True, crossed=False)},
        presets={
            "default": Variant(as_given=("n_ensembles",), learns=True, cost=4),
            "retrieval": Variant(retrieval, dict(context_size=16), learns=True),
        },
        values={"clip_sigma": [1.5], "temperature": [0.5], "permute_classes": [False]},
        left_out={"use_flash": "it needs a GPU"},
        sizes={
            "long": dict(rows=1030),
            "wide": dict(rows=140, columns=130),
            "many-classes": dict(rows=100, classes=18),
        },
        cases={"options/subsampled-columns": ["feature_reduction=subsample", "wide"]},
        steady=Variant(dict(use_flash=False, compile=False, verbose=False), dict(n_ensembles=2, seed=0)),
        plainest=Variant(call=dict(n_ensembles=1)),
        stable=True,
        many_queries=4200,
        reader=ensemble_probabilities if task == "classification" else None,
        arguments=arguments,
        contracts=[inspection("logits", logits, task="classification")],
    )
