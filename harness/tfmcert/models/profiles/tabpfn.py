"""TabPFN's routes, presets and sizes, from the source of tabpfn 9.2."""

import os
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch

from tfmcert.contracts import tables
from tfmcert.contracts.contract import Contract, Task, Variant
from tfmcert.contracts.families.outputs import labels_count
from tfmcert.contracts.families.queries import alone, reordered
from tfmcert.contracts.families.tables import repeatable
from tfmcert.contracts.profile import PROMISES, Profile
from tfmcert.contracts.readers import quantiles_by_keyword
from tfmcert.contracts.refusals import INPUTS
from tfmcert.models.profiles import tabpfn_outputs as outputs
from tfmcert.models.profiles.tabpfn_options import (
    LABEL_TRANSFORMS,
    NO_PRODUCTS,
    WORDS,
    class_options,
    common_options,
    configured,
    label_options,
    transformed,
    unlisted_transforms,
)
from tfmcert.models.tabpfn_architecture import RELEASED_PRESETS

QUANTILES = partial(quantiles_by_keyword, keyword="quantiles", output_type="quantiles")
QUANTIZED = 0.05
"""By default the cache is held in 8 bits."""


def profile(task: Task) -> Profile:
    presets = {name: Variant(configured(**{**NO_PRODUCTS, **RELEASED_PRESETS[name]})) for name in ("v2.6", "v3")}
    released, usual = presets["v3"].options, dict(fit_mode="fit_preprocessors")
    exact = dict(fit_mode="fit_with_cache", kv_cache_precision="auto")
    # Untransformed values hash alike on every processor.
    hashed = transformed(("none", "none"), FINGERPRINT_FEATURE=True, ENABLE_GPU_PREPROCESSING=False, **NO_PRODUCTS)
    fingerprint = Variant(hashed, hashes=True, table=(tables.duplicates,))
    subsampled = configured(4, SUBSAMPLE_SAMPLES=24, REGRESSION_Y_PREPROCESS_TRANSFORMS=("safepower",))

    def route(options: dict[str, Any], under: Variant = Variant(), **rest: Any) -> Variant:  # noqa: B008
        like = replace(under, options={**under.options, **usual})
        return replace(under, options={**under.options, **usual, **options}, like=like, **rest)

    routes = {
        "cache": route(dict(fit_mode="fit_with_cache"), floor=QUANTIZED),
        "exact-cache": route(exact, table=WORDS),
        "low-memory": route(dict(fit_mode="low_memory")),
        "memory-saving": route(dict(memory_saving_mode=True)),
        "double": route(dict(inference_precision=torch.float64), floor=QUANTIZED),
        "released-cache": route(exact, Variant(released), table=(tables.missing, tables.discrete, tables.far_queries)),
        "released-low-memory": route(dict(fit_mode="low_memory"), Variant(released), table=WORDS),
        "subsampled-low-memory": route(dict(fit_mode="low_memory"), Variant(subsampled)),
        "subsampled-cache": route(exact, Variant(subsampled), table=(tables.missing,)),
        "fingerprint-cache": route(exact, fingerprint),
    }
    own = [
        Contract("memory/saved/plain", outputs.saved, WORDS, variant=Variant(released), reloads=True),
        Contract("memory/saved/cache", outputs.saved, variant=routes["cache"]),
        Contract("queries/alone/fingerprint", alone, fingerprint.table, variant=fingerprint),
        Contract("queries/reordered/fingerprint", reordered, fingerprint.table, variant=fingerprint),
        Contract("memory/global-seed/subsampled", repeatable, variant=Variant(subsampled), rounding="none"),
        Contract("outputs/embeddings", outputs.embeddings, floor=1e-3),
        Contract(
            "routes/query-chunks",
            outputs.in_chunks,
            (),
            dict(setting="max_batched_test_rows", value=3),
            routes["exact-cache"],
        ),
        Contract("routes/member-by-member", outputs.in_chunks, (), dict(setting="max_batched_estimator_rows", value=0)),
    ]
    options = common_options() | {"fingerprint": fingerprint, "subsampled-rows": Variant(subsampled)}
    own += [
        Contract(f"options/transform-{name}-in-budget", repeatable, variant.table, variant=variant, rounding="none")
        for name, variant in unlisted_transforms().items()
    ]
    # Past 100 rows a column of few values is taken for categories, and past 500 columns each member sees a part.
    sizes = {
        "inferred-categories": Variant(released, table=(tables.discrete, tables.missing), size=dict(rows=110)),
        "long": Variant(size=dict(rows=1030)),
        "wide": Variant(released, size=dict(rows=16, columns=510)),
    }
    # Past 200,000 cells it saves memory, and past a million its SVD is a randomized one.
    first = {**RELEASED_PRESETS["v3"], "PREPROCESS_TRANSFORMS": RELEASED_PRESETS["v3"]["PREPROCESS_TRANSFORMS"][:1]}
    large = Variant(configured(1, **first), size=dict(rows=5010, columns=200))
    own += [Contract("large/million-cells", repeatable, variant=large, rounding="none")]
    if task == "regression":
        own += [
            Contract(
                f"outputs/labels-count/{name}",
                labels_count,
                variant=Variant(configured(1, REGRESSION_Y_PREPROCESS_TRANSFORMS=(name,))),
            )
            for name in LABEL_TRANSFORMS
        ]
        options |= label_options()
        own += _distributions(released)
    else:
        options |= class_options()
        sizes["ten-classes"] = Variant(size=dict(rows=60, classes=10))
        own += [
            Contract("outputs/logits", outputs.logits, variant=Variant(dict(n_estimators=1, softmax_temperature=0.5)))
        ]
    batched = {"method": "predict_batched" if task == "regression" else "predict_proba_batched"}
    own += [Contract("routes/several-tables", outputs.several_tables, (), batched, Variant(released))]
    promises: dict[str, Any] = {promise: {} for promise in PROMISES if promise not in ("column-order", "class-order")}
    promises["idle-columns"] = dict(inference_config=NO_PRODUCTS)
    return Profile(
        promises=promises,
        accepts=INPUTS.keys()
        - {"repeated", "jumbled", "featureless", "classes", "invalid", "reordered", "tiny", "dates"},
        routes=routes,
        options=options,
        presets=presets,
        sizes=sizes,
        # "auto" precision is bfloat16 on some processors, and one rounding redraws a row's fingerprint.
        steady=Variant(
            configured(FINGERPRINT_FEATURE=False)
            | dict(inference_precision=torch.float32, ignore_pretraining_limits=True)
        ),
        plainest=Variant(configured(1, CLASS_SHIFT_METHOD=None)),
        stable=True,
        many_queries=4200,
        quantiles=QUANTILES if task == "regression" else None,
        keep_weights=lambda _: mock.patch.dict(os.environ, TABPFN_MODEL_CACHE_SIZE="2"),
        contracts=own,
    )


def _distributions(released: Any) -> list[Contract]:
    # In a mixture one member covers for another's empty bucket, and a low temperature gives a small network thin tails.
    one = configured(1, REGRESSION_Y_PREPROCESS_TRANSFORMS=("safepower",))
    cases = {
        "plain": (released, (), True),
        "outlying-labels": (released, (tables.outlying_labels,), False),
        "one-member": (one, (), True),
        "sharp": (dict(one, softmax_temperature=0.1), (), False),
    }
    return [
        Contract("outputs/output-types", outputs.output_types, variant=Variant(released)),
        *(
            Contract(
                f"outputs/log-score/{name}", outputs.log_score, table, {"covers": covers}, Variant(options), floor=1e-3
            )
            for name, (options, table, covers) in cases.items()
        ),
    ]
