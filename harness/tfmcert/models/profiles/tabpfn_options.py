"""The options of TabPFN that the contracts sweep.

No subsample's size lets two classes tie for its last row, since NumPy breaks that tie differently by processor.
"""

from typing import Any, get_args, get_type_hints

import numpy as np
from tabpfn.preprocessing import PreprocessorConfig

from tfmcert.contracts import frames, tables
from tfmcert.contracts.contract import Variant
from tfmcert.models.tabpfn_architecture import RELEASED_PRESETS

# One ensemble runs a whole group, a member for each, so that few fits reach every transform.
TRANSFORMS = {
    "uniform": ("quantile_uni", "quantile_uni_coarse", "quantile_uni_fine"),
    "normal": ("quantile_norm", "quantile_norm_coarse", "quantile_norm_fine"),
    "extrapolating": ("quantile_uni_extrapolate",),
    "scalers": ("squashing_scaler_default", "squashing_scaler_max10", "robust"),
    "power": ("power", "safepower", "safepower_box"),
    "kernel": ("kdi", "kdi_uni"),
}
IN_TORCH = ("uniform", "extrapolating", "scalers")
ENCODINGS = ("none", "onehot", "ordinal", "ordinal_shuffled", "ordinal_very_common_categories_shuffled")
LABEL_TRANSFORMS = ("safepower", "quantile_norm", "quantile_uni", "1_plus_log", "robust")
TUNING = dict(calibrate_temperature=True, tuning_n_folds=1, tuning_holdout_frac=0.5)
WORDS = (tables.missing, tables.discrete, frames.mixed, frames.missing_words)
NO_PRODUCTS: dict[str, Any] = dict(POLYNOMIAL_FEATURES="no")
"""The v2.6 checkpoint asks for products of columns, which would otherwise reach a variant that is not about them."""


def configured(members: int = 2, **config: Any) -> dict[str, Any]:
    return {"n_estimators": members, "inference_config": config}


def transformed(names: tuple[str, ...], **config: Any) -> dict[str, Any]:
    members = [dict(name=name, categorical_name="numeric") for name in names]
    return configured(len(names), PREPROCESS_TRANSFORMS=members, **config)


def tuned(options: dict[str, Any], **rest: Any) -> Variant:
    """The temperature is the best of a grid with steps of 0.01, so another processor can tip a near tie by one step.

    That moves a probability by up to 0.004, and a baseline's four projections can read it as twice that.
    """
    return Variant(options, floor=0.01, **rest)


def common_options() -> dict[str, Any]:
    def encoded(**member: Any) -> list[dict[str, Any]]:
        return [dict(name="none", categorical_name=name, **member) for name in ENCODINGS]

    svd = [
        dict(name="none", categorical_name="numeric", global_transformer_name=name)
        for name in ("svd", "svd_quarter_components")
    ]
    narrow = [dict(name="quantile_uni", categorical_name="ordinal", max_features_per_estimator=3)]
    seeded = configured(SUBSAMPLE_SAMPLES=0.75, **RELEASED_PRESETS["v3"]) | dict(tuning_config=TUNING)
    declared = dict(categorical_features_indices=[4])
    return {
        "ensemble": Variant(as_given=("n_estimators",)),
        **{
            f"transform-{group}": transformed(names, ENABLE_GPU_PREPROCESSING=False)
            for group, names in TRANSFORMS.items()
        },
        **{
            f"transform-{group}-in-torch": transformed(TRANSFORMS[group], ENABLE_GPU_PREPROCESSING=True)
            for group in IN_TORCH
        },
        "encodings": Variant(configured(len(ENCODINGS), PREPROCESS_TRANSFORMS=encoded()), table=WORDS),
        "svd": configured(PREPROCESS_TRANSFORMS=svd, ENABLE_GPU_PREPROCESSING=False),
        "products": configured(POLYNOMIAL_FEATURES="all"),
        "outliers": configured(OUTLIER_REMOVAL_STD=1.0),
        "columns-rotated": configured(FEATURE_SHIFT_METHOD="rotate"),
        **{
            f"columns-{method}": Variant(
                configured(3, PREPROCESS_TRANSFORMS=narrow, FEATURE_SUBSAMPLING_METHOD=method), table=WORDS
            )
            for method in ("balanced", "random")
        },
        "subsampled-share": configured(3, SUBSAMPLE_SAMPLES=0.5),
        # The constant column is dropped, which moves the declared one.
        "declared-categories": Variant(
            dict(declared, **configured(PREPROCESS_TRANSFORMS=encoded()[1:3])),
            table=(tables.discrete, tables.constant_column),
        ),
        # The components of these words move with the processor, so only the outputs' shape and finiteness count.
        "text": Variant(configured(TRANSFORM_TEXT=True, TEXT_N_COMPONENTS=2), table=(frames.identifiers,), floor=1.0),
        "declared-empty-then-words": Variant(declared, table=(frames.mixed, frames.empty_then_words)),
        "seeded-by-generator/subsampled": tuned(seeded | dict(random_state=np.random.default_rng(0))),
        "seeded-by-state/subsampled": tuned(seeded | dict(random_state=np.random.RandomState(0))),
        "listed-rows": configured(SUBSAMPLE_SAMPLES=[list(range(30)), list(range(10, 40))]),
        "infinities": Variant(configured(PASSTHROUGH_INF=True), table=(tables.infinite,)),
        "dates": Variant(configured(TRANSFORM_DATES=True), table=(frames.dates,)),
        "temperature": dict(softmax_temperature=0.5),
        "tuned-temperature": tuned(dict(tuning_config=TUNING)),
        "averaged-logits": dict(average_before_softmax=True),
        "v3.5": configured(**RELEASED_PRESETS["v3.5"]),
    }


def label_options() -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name in LABEL_TRANSFORMS:
        options[f"labels-{name}"] = configured(REGRESSION_Y_PREPROCESS_TRANSFORMS=(None, name))
        # A member's subsample may lack the outliers, so that its transform is fitted far from the labels' range.
        part = configured(4, REGRESSION_Y_PREPROCESS_TRANSFORMS=(name,), SUBSAMPLE_SAMPLES=12)
        options[f"labels-{name}-subsampled"] = Variant(part, table=(tables.outlying_labels,))
    return options


def class_options() -> dict[str, Any]:
    return {
        "balanced": dict(balance_probabilities=True),
        "majority-downsampled": configured(SUBSAMPLE_SAMPLES=32, SAMPLE_SUBSAMPLING_METHOD="majority_downsample"),
        "subsampled-rare-class/13-rows": Variant(configured(4, SUBSAMPLE_SAMPLES=13), table=(tables.rare_class,)),
        "tuned-rare-class": tuned(dict(tuning_config=dict(TUNING, tuning_n_folds=2)), table=(tables.rare_class,)),
        "classes-rotated": configured(4, CLASS_SHIFT_METHOD="rotate"),
        "many-classes": Variant(size=dict(rows=80, classes=12)),
    }


def unlisted_transforms() -> dict[str, Variant]:
    """Every other transform that this release offers, with too small a budget of columns for what it may add."""
    offered = get_args(get_type_hints(PreprocessorConfig)["name"])
    listed = {name for names in TRANSFORMS.values() for name in names}
    names = [name for name in offered if name not in listed and not name.startswith("kdi_alpha")]
    member = dict(categorical_name="ordinal", max_features_per_estimator=3)
    options = {name: configured(1, PREPROCESS_TRANSFORMS=[dict(member, name=name)], **NO_PRODUCTS) for name in names}
    return {name: Variant(each, table=(tables.discrete,)) for name, each in options.items()}
