"""The experiments that check the certificates against predictions, kernels, heads, ensembles and cached scores."""

from collections.abc import Iterator

from tfmcert.report.experiment import Findings, by_setting
from tfmcert_suites.experiments.fairness import Compared
from tfmcert_suites.experiments.tables import across, claims, listed, number, settings, span, spread, tally


def forward_differences(found: Findings) -> Iterator[Compared]:
    steps = {"step 0.05": "forward_error_short", "0.1": "forward_error_middle", "0.2": "forward_error_long"}
    yield settings("Relative error", found, {**steps, "median": "forward_error"})
    kinds = ("response", "affine", "separable", "coupled")
    yield settings("Bumps to pairs of labels, and the controls'", found, {kind: f"pairwise_{kind}" for kind in kinds})
    responds = found["pairwise_separable"] > found["pairwise_affine"]
    yield claims(
        ("the separable control answers a pair of bumps more than the affine", tally(responds), "it can"),
        ("median error over the settings", number(found["forward_error"].median()), "0.046"),
        ("settings under 0.5", tally(found["forward_error"] < 0.5), "15 of 16"),
    )


def validation(found: Findings) -> Iterator[Compared]:
    yield settings(
        "Table 6",
        found,
        {
            "step": "validation_step",
            "cosine": found["validation_median_cosine"].map("{:.4f}".format),
            "median error": "validation_median_error",
            "largest": "validation_max_error",
            "matched": "validation_matched_columns",
            "Hessian / gradient": "validation_hessian_over_gradient",
        },
    )
    yield claims(
        ("settings that meet the thresholds", tally(found["validation_passed"] == 1), "10 of 10"),
        ("highest median error", number(found["validation_median_error"].max()), "0.0034"),
    )


def readout_head(found: Findings) -> Iterator[Compared]:
    ratios = found.each("head_x_sep_share") / found.each("x_sep_share")
    columns = {"mean readout": found["x_sep_share"], "before the head": found["head_x_sep_share"]}
    yield settings("X_sep share", found, {**columns, "ratio": by_setting(ratios).mean()})
    yield claims(
        ("contexts that are joint before the head", tally(found.each("head_joint")), "8 of 8"),
        ("X_sep share before the head", span(found.each("head_x_sep_share")), "0.50 to 0.97"),
        ("its ratio to that of the mean readout", spread(ratios), "0.95 ± 0.13"),
        ("the lowest ratio", number(ratios.min()), "0.70"),
    )


def default_predictions(found: Findings) -> Iterator[Compared]:
    yield settings(
        "The paper's bump test, and the exact block-permutation test",
        found,
        {
            "bump response": "bumps_response",
            "over its floor": "bumps_factor",
            "ensemble / member": "bumps_complete_over_single",
            "exact: joint": by_setting(found.each("joint")).agg(tally),
            "joint effect": "effect",
        },
    )
    orderings = found.where(lambda setting: setting.model.startswith("tabdpt"))
    ensembles = found.where(lambda setting: not setting.model.startswith("tabdpt"))
    unlike = "of another step and floor"
    yield claims(
        ("response over the floor", span(ensembles.each("bumps_factor")), unlike),
        ("complete over single response", span(ensembles["bumps_complete_over_single"]), "0.41 to 1.03"),
        ("TabDPT's feature orderings: over the floor", span(orderings.each("bumps_factor")), unlike),
        ("and complete over single", span(orderings.each("bumps_complete_over_single")), "0.54 to 1.54"),
        ("contexts that the exact test proves joint", tally(found.each("joint")), "left open"),
    )


def attention_patch(found: Findings) -> Iterator[Compared]:
    yield settings(
        "Shifts of the predictions, in their own standard deviations",
        found,
        {
            "same labels": "patch_replay_shift",
            "zero labels": "patch_shift",
            "those, on permuted labels": "patch_permuted_shift",
            "on the way there": by_setting(found.series(lambda r: r.details.get("patch_interpolation", [])[:-1])).agg(
                lambda values: listed(values.to_numpy().reshape(-1, 3).mean(0))
            ),
            "one call, at most": "patch_largest_single_shift",
            "NMSE ratio": "patch_nmse_ratio",
            "permutation response kept": "patch_permutation_response",
        },
    )
    ratios, shifts = found["patch_nmse_ratio"], across(found["patch_permuted_shift"], "model")
    yield claims(
        ("same-label replay changes nothing (here: under 1e-4)", tally(found["patch_replay_shift"] < 1e-4), "16 of 16"),
        ("shift under zero-label scores over six permutations, by model", span(shifts), "0.60 to 0.97"),
        ("settings whose NMSE gets worse", tally(ratios > 1), "13 of 16"),
        ("median NMSE ratio", number(ratios.median()), "5.12"),
        ("the shift grows monotonically", tally(found["patch_monotone"] == 1), "15 of 16"),
        ("one call shifts more than all", tally(found["patch_largest_single_shift"] > found["patch_shift"]), "some"),
    )
