"""TabFM's routes and options, from the source of tabfm 1.0."""

from typing import Any

from tfmcert.contracts import forms, frames, tables
from tfmcert.contracts.contract import Contract, Task, Variant
from tfmcert.contracts.families.queries import alone
from tfmcert.contracts.families.tables import repeatable
from tfmcert.contracts.profile import PROMISES, Profile
from tfmcert.contracts.subject import parameters

# Fitting the default power transform takes longer than a miniature's prediction, so a preset's contracts alone do it.
DEFAULT = Variant(as_given=("norm_methods",))
CHEAP = dict(norm_methods="none")
FIVE = dict(CHEAP, n_estimators=5)
WORDS = (tables.missing, frames.mixed, frames.missing_words)
"""It imputes and encodes only in data frames."""


def profile(task: Task) -> Profile:
    extended = Variant(dict(FIVE, n_feature_crosses="sqrt", n_svd_features="sqrt"), table=WORDS)
    weighted = Variant(dict(CHEAP, enable_nnls=True, num_folds_for_cv=2), table=WORDS)
    fewer_rows = Variant(dict(CHEAP, max_num_rows=24), table=WORDS)
    options: dict[str, Any] = {
        "ensemble": Variant(as_given=("norm_methods", "n_estimators")),
        **{f"norm-{name}": dict(norm_methods=name) for name in ("quantile", "quantile_rtdl", "robust")},
        "unshuffled": dict(CHEAP, feat_shuffle_method="none"),
        "outlier-threshold": dict(CHEAP, outlier_threshold=1.0),
        "permuted-categories": Variant(dict(CHEAP, permute_categorical=True), table=WORDS),
        "categories-by-frequency": Variant(dict(CHEAP, cat_encoder_mode="frequency"), table=WORDS),
        "fewer-columns": Variant(dict(CHEAP, max_num_features=3), table=WORDS),
        "fewer-rows": fewer_rows,
        "crosses-and-svd": extended,
        "weighted-members": weighted,
        "one-validation-split": Variant(dict(weighted.options, min_rows_for_single_val_split=10)),
    }
    promises: dict[str, Any] = {promise: {} for promise in PROMISES if promise not in ("column-order", "class-order")}
    sizes = {
        "long": Variant(CHEAP, size=dict(rows=1030)),
        "wide": Variant(CHEAP, size=dict(rows=24, columns=70)),
    }
    if task == "classification":
        calibrated = dict(CHEAP, num_folds_for_cv=2, average_logits=False)
        options |= {
            "classes-in-order": dict(CHEAP, class_shift=False),
            "averaged-probabilities": dict(FIVE, average_logits=False, softmax_temperature=0.5),
            "temperature": dict(CHEAP, softmax_temperature=0.5),
            "vector-calibration": dict(calibrated, multiclass_calibration_method="vector"),
            "platt-calibration": Variant(
                dict(calibrated, binary_calibration_method="platt"), table=(tables.two_classes,)
            ),
            "weighted-members": Variant(dict(weighted.options, average_logits=False), table=WORDS),
            "one-validation-split": dict(calibrated, enable_nnls=True, min_rows_for_single_val_split=10),
            "many-classes": Variant(CHEAP, size=dict(rows=80, classes=12)),
        }
        sizes["ten-classes"] = Variant(CHEAP, size=dict(rows=60, classes=10))
    return Profile(
        promises=promises,
        accepts=(
            "unusual",
            "featureless",
            "frames",
            "series",
            "extension",
            "text",
            "dates",
            "names",
            "objects",
            "settings",
        ),
        routes={
            "batches": Variant(dict(FIVE, batch_size=2), like=Variant(FIVE)),
            "one-batch": Variant(dict(extended.options, batch_size=None), like=extended, table=WORDS),
        },
        options=options,
        sizes=sizes,
        presets={"default": DEFAULT},
        steady=Variant(dict(n_estimators=2, norm_methods=["none", "robust"])),
        plainest=Variant(dict(n_estimators=1, class_shift=False) if task == "classification" else dict(n_estimators=1)),
        stable=True,
        many_queries=4200,
        arguments=parameters,  # A clone would copy the network, which is one of them.
        contracts=[
            Contract("queries/alone/crosses-and-svd", alone, WORDS, variant=extended),
            Contract("queries/alone/dates", alone, (frames.dates,)),
            Contract("memory/global-seed/crosses-and-svd", repeatable, WORDS, variant=extended, rounding="none"),
            Contract("memory/global-seed/fewer-rows", repeatable, (forms.frame,), variant=fewer_rows, rounding="none"),
        ],
    )
