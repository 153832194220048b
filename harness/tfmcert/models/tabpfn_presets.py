"""The preprocessing that TabPFN's checkpoints ask for, and where its row fingerprint can be trusted."""

from typing import Any

from tfmcert.models.adapter import Config

# fmt: off
# A checkpoint carries its own presets from v2.6 on; the package supplies the earlier ones'. That of v2.6 is the
# default of tabpfn 7.0. Those of v3 and v3.5 follow a public port's transcription, not the checkpoints themselves.
_SVD = dict(
    categorical_name="ordinal_very_common_categories_shuffled", global_transformer_name="svd_quarter_components"
)
RELEASED_PRESETS: dict[str, Config] = {
    "v2.6": dict(
        PREPROCESS_TRANSFORMS=[
            dict(name="quantile_uni", categorical_name="numeric", max_features_per_estimator=680),
            dict(name="quantile_uni", append_original="auto", **_SVD),
        ],
        REGRESSION_Y_PREPROCESS_TRANSFORMS=("none",), POLYNOMIAL_FEATURES=10, OUTLIER_REMOVAL_STD=None,
        MAX_NUMBER_OF_FEATURES=2000, MAX_NUMBER_OF_SAMPLES=50_000,
    ),
    "v3": dict(
        PREPROCESS_TRANSFORMS=[
            dict(name="squashing_scaler_default", **_SVD),
            dict(name="quantile_uni", categorical_name="numeric", append_original="auto"),
        ],
        REGRESSION_Y_PREPROCESS_TRANSFORMS=(None, "safepower"), ENABLE_GPU_PREPROCESSING=True, OUTLIER_REMOVAL_STD=None,
        FEATURE_SUBSAMPLING_METHOD="auto", FEATURE_SUBSAMPLING_IMPORTANCE_TOP_K_COUNT=150,
    ),
    "v3.5": dict(
        PREPROCESS_TRANSFORMS=[dict(name="none", categorical_name="ordinal_shuffled", max_features_per_estimator=768)],
        OUTLIER_REMOVAL_STD=12.0, SOFTMAX_TEMPERATURE=1.0, ENABLE_GPU_PREPROCESSING=True,
    ),
}
# A miniature is trained on plain standardized features, so its checkpoint asks for no more than that.
MINIATURE_PRESETS = dict(
    PREPROCESS_TRANSFORMS=[dict(name="none", categorical_name="numeric")],
    REGRESSION_Y_PREPROCESS_TRANSFORMS=(None,), FINGERPRINT_FEATURE=False, OUTLIER_REMOVAL_STD=4.0,
)
# fmt: on


def hashes_rounding_errors(config: Any, members: int | str) -> bool:
    """Whether another processor can redraw the column that holds a hash of each preprocessed row.

    Untransformed values and NumPy's uniform quantiles come out bit for bit whatever the vector instructions.
    An SVD, a fitted power or a transform in torch does not, and one changed bit makes a new hash.
    """
    exact = ("none",) if config.ENABLE_GPU_PREPROCESSING else ("none", "quantile_uni", "quantile_uni_coarse")
    used = config.PREPROCESS_TRANSFORMS[:1] if members == 1 else config.PREPROCESS_TRANSFORMS
    return config.FINGERPRINT_FEATURE and any(
        preset.name not in exact or preset.global_transformer_name not in (None, "None") for preset in used
    )
