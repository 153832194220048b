"""TabDPT's routes and options, from the source of tabdpt 1.2. Its ensemble is an argument of `predict`."""

from typing import Any

import numpy as np

from tfmcert.contracts import tables
from tfmcert.contracts.contract import Contract, Pair, Task, Variant
from tfmcert.contracts.families.queries import alone
from tfmcert.contracts.profile import Profile
from tfmcert.contracts.subject import parameters
from tfmcert.contracts.use import Use

NORMALIZERS = ("minmax", "robust", "power", "quantile-uniform", "quantile-normal", "log1p", None)
RETRIEVAL = dict(context_reduction="retrieval")
PART = dict(context_size=16)


def arguments(estimator: Any) -> dict[str, Any]:
    """It keeps two of them under other names, so it cannot be cloned."""
    kept = {name: value for name, value in parameters(estimator).items() if name != "mode"}
    return kept | {"model_weight_path": estimator.path, "clip_sigma": estimator.model.clip_sigma}


def ensemble_probabilities(model: Any, Q: Any, **call: Any) -> Any:
    """`predict_proba` is one member; this is what `predict` takes its class from."""
    return np.array(model.ensemble_predict_proba(Q, **call), dtype=float)


def logits(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """The probabilities are the softmax of the logits over the temperature."""
    model = use.fit(X, y)
    weights = np.exp(model.predict_proba(Q, return_logits=True, seed=0) / 0.5)
    return model.predict_proba(Q, temperature=0.5, seed=0), weights / weights.sum(axis=1, keepdims=True)


def profile(task: Task) -> Profile:
    retrieved, wide = Variant(RETRIEVAL, PART), dict(rows=140, columns=130)
    options = {
        "ensemble": Variant(as_given=("n_ensembles",)),
        "one-member": Variant(call=dict(n_ensembles=1)),
        **{f"normalizer-{name}".lower(): Variant(dict(normalizer=name)) for name in NORMALIZERS},
        "missing-indicators": Variant(dict(missing_indicators=True)),
        "clip": Variant(dict(clip_sigma=1.0)),
        "subsample": Variant(call=PART),
        "retrieval": retrieved,
        "retrieval-inner-product": Variant(dict(RETRIEVAL, faiss_metric="ip"), PART, table=(tables.negative,)),
        "subsampled-columns": Variant(dict(feature_reduction="subsample"), size=wide),
    }
    sizes = {"long": Variant(size=dict(rows=1030)), "wide": Variant(size=wide)}
    own = [Contract("queries/alone/retrieval", alone, (tables.missing,), variant=retrieved)]
    if task == "classification":
        options |= {
            "balanced-subsample": Variant(dict(context_reduction="subsample-balanced"), PART),
            "temperature": Variant(call=dict(temperature=0.5)),
            "classes-in-order": Variant(call=dict(permute_classes=False)),
            "retrieval-many-classes": Variant(RETRIEVAL, PART, table=(tables.missing,), size=dict(rows=80, classes=18)),
        }
        sizes["many-classes"] = Variant(size=dict(rows=100, classes=18))
        own += [Contract("outputs/logits", logits)]
    return Profile(
        promises=(
            *("label-shift", "label-scale", "feature-shift", "feature-scale", "context-order"),
            *("idle-columns", "constant-labels", "every-label", "half-precision"),
        ),
        accepts=("unusual", "featureless", "classes", "missing", "settings"),
        routes={
            "batches": Variant(call=dict(batch_size=3)),
            "whole-context": Variant(RETRIEVAL, dict(context_size=40)),
            "subsample-batches": Variant(call=dict(PART, batch_size=3), like=Variant(call=PART)),
            "retrieval-batches": Variant(RETRIEVAL, dict(PART, batch_size=3), like=retrieved),
        },
        options=options,
        presets={"retrieval": retrieved},
        sizes=sizes,
        steady=Variant(dict(use_flash=False, compile=False, verbose=False), dict(n_ensembles=2, seed=0)),
        plainest=Variant(call=dict(n_ensembles=1)),
        stable=True,
        many_queries=4200,
        reader=ensemble_probabilities if task == "classification" else None,
        arguments=arguments,
        contracts=own,
    )
