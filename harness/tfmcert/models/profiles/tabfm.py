"""What TabFM's signature does not say, from the source of tabfm 1.0."""

import copy
from functools import cache, partial
from typing import Any

import torch

from tfmcert.contracts.case import Variant
from tfmcert.contracts.profile import PROMISES, Profile
from tfmcert.contracts.specimen import BUILD, weight_bytes
from tfmcert.estimator import Task, parameters
from tfmcert.models.model import Model

ACCEPTS = "unusual featureless frames series extension flags text dates names objects settings"


def _network_for(task: Task) -> Any:
    return Model("tabfm", "miniature", task=task).public_estimator(dtype="float32").model


def profile(estimator: Any, task: Task) -> Profile:
    weighted = dict(enable_nnls=True) if task == "regression" else dict(enable_nnls=True, average_logits=False)
    options = {
        "ensemble": Variant(as_given=("n_estimators",), learns=True, crossed=False),
        "weighted-members": Variant(weighted, learns=True, cost=2),
    }
    default = Variant(as_given=("n_estimators", "norm_methods"), learns=True, cost=16)
    presets = {"default": default}
    if weight_bytes(estimator) < 2**30:  # The package's loader casts the network, unless it is told not to.
        as_loaded = cache(lambda: copy.deepcopy(estimator.model).to(torch.bfloat16))
        presets["default-precision"] = Variant({"model": {BUILD: as_loaded}}, coarse=True, learns=True)
    other_network = partial(_network_for, "classification" if task == "regression" else "regression")
    return Profile(
        promises=[promise for promise in PROMISES if promise not in ("column-order", "class-order")],
        # Categories are numbered as they first appear.
        exceptions={"feature-scale": [], "label-shift": [], "label-scale": [], "context-order": ["*", "typed"]},
        accepts=ACCEPTS.split(),
        options=options,
        presets=presets,
        values={
            "norm_methods": ["none", "power", "quantile", "quantile_rtdl", "robust"],
            "feat_shuffle_method": ["none"],
            "outlier_threshold": [1.5],
            "min_rows_for_single_val_split": [10],
            "num_folds_for_cv": [3],
        },
        left_out={"use_amp": "it has no effect", "model": "it is the network"},
        wrong_weights={"other-task": {"model": {BUILD: other_network}}},
        sizes={"long": dict(rows=1030), "wide": dict(rows=24, columns=70), "ten-classes": dict(rows=60, classes=10)},
        steady=Variant(dict(n_estimators=2, norm_methods=["none", "robust"], num_folds_for_cv=2)),
        plainest=Variant(dict(n_estimators=1, class_shift=False) if task == "classification" else dict(n_estimators=1)),
        stable=True,
        many_queries=4200,
        arguments=parameters,  # A clone would copy the network, which is one of them.
    )
