"""The certificates themselves: exact, to first order, by probes, and at other context sizes."""

from collections.abc import Iterator, Mapping

from tfmcert.measure.declarations import Sheet
from tfmcert.report.experiment import Findings
from tfmcert_suites.experiments.fairness import Compared, Match
from tfmcert_suites.experiments.tables import across, claims, in_brackets, number, ranges, settings, span, tally

BY_MODEL = {
    "A_T share": "a_t_share",
    "X_sep share": "x_sep_share",
    "A_T drop": "attention_a_t_drop",
    "X_sep drop": "attention_x_sep_drop",
    "through scores": "attention_through_scores",
    "past scores": "attention_past_scores",
}
TABLE_2 = {
    "tabicl-v2": (0.987, 0.631, 0.816, 0.820, 0.96, 0.19),
    "tabpfn-v3": (0.985, 0.708, 0.859, 0.900, 0.99, 0.14),
    "tabpfn-v2.6": (0.977, 0.734, 0.909, 0.953, 1.00, 0.09),
    "tabfm": (0.992, 0.675, 0.782, 0.821, 0.94, 0.22),
    "tabdpt-v1.2": (0.983, 0.404, 0.680, 0.753, 0.93, 0.32),
}
"""With the operator split of C.4."""
TABLE_9 = {
    "tabicl-v2": (0.821, 0.828),
    "tabpfn-v3": (0.877, 0.886),
    "tabpfn-v2.6": (0.915, 0.914),
    "tabdpt-v1.2": (0.696, 0.706),
}


def _by_model(title: str, found: Findings, columns: dict[str, str], paper: Mapping[str, tuple[float, ...]]) -> Compared:
    means = [across(found[name], "model", "weights") for name in columns.values()]
    keys = list(dict.fromkeys((finding.setting.model, finding.weights) for finding in found.found))
    rows = [[*key, *(number(mean.get(key)) for mean in means)] for key in keys]
    cited = [[f"{value:g}" for value in paper.get(model, ())] or [""] * len(means) for model, _ in keys]
    return in_brackets(Sheet(title, ["model", "weights", *columns], rows, 2), cited, Match.SOME_MODELS)


def exact_hessian(found: Findings) -> Iterator[Compared]:
    yield settings(
        "Table 8",
        found,
        {
            "X_sep share": "x_sep_share",
            "over contexts": ranges(found.each("x_sep_share")),
            "A_T share": "a_t_share",
            "X_sep / gradient": "x_sep_over_gradient",
            "A_T drop": "attention_a_t_drop",
            "X_sep drop": "attention_x_sep_drop",
            "cosine": "attention_cosine",
            "NMSE": "nmse",
            "ridge's": "ridge_nmse",
        },
    )
    yield _by_model("Tables 2 and 9, means over the tables", found, BY_MODEL, TABLE_2)
    yield claims(
        ("settings that are joint in every context", tally(found["joint"] == 1), "20 of 20"),
        ("mean A_T share", number(found["a_t_share"].mean()), "0.985"),
        ("mean X_sep share", number(found["x_sep_share"].mean()), "0.630"),
        ("X_sep share over the settings", span(found["x_sep_share"]), "0.239 to 0.916"),
        ("mean attention drop of A_T", number(found["attention_a_t_drop"].mean()), "0.809"),
        ("mean attention drop of X_sep", number(found["attention_x_sep_drop"].mean()), "0.850"),
        ("cosine between the two parts", span(found["attention_cosine"]), "-0.12 to 0.28"),
    )


def first_order(found: Findings) -> Iterator[Compared]:
    yield settings("Table 7", found, {"Δperm, naive": "delta_perm", "Δperm⊥": "delta_perm_perp", "LS": "ls"})
    rejected = (found["ls"] > 0.01) & (found["delta_perm_perp"] > 0.01)
    yield claims(
        ("both corrected statistics reject fixed weights (here: above 0.01)", tally(rejected), "32 of 32"),
        ("LS over the settings", span(found["ls"]), "0.722 to 0.925"),
    )


def probes(found: Findings) -> Iterator[Compared]:
    ends = found.series(lambda result: [result.figures.get(f"probe_a_t_drop_{end}") for end in ("low", "high")])
    columns = {
        "A_T / gradient": "probe_a_t_over_gradient",
        "A_T share": "probe_a_t_share",
        "A_T drop": "probe_a_t_drop",
    }
    yield settings("Table 7", found, {**columns, "its 95% intervals": ranges(ends), "clamped": "probe_clamped"})
    drops = {"tangent norm drop": "probe_projected_drop", "A_T drop": "probe_a_t_drop"}
    yield _by_model("Table 9, means over the tables", found, drops, TABLE_9)
    yield claims(
        ("A_T share over the settings", span(found["probe_a_t_share"]), "0.948 to 0.996"),
        ("mean attention drop of A_T", number(found["probe_a_t_drop"].mean()), "0.834"),
        ("mean attention drop of the tangent norm", number(found["probe_projected_drop"].mean()), "0.827"),
        ("the clamp's null bias over the tangent norm, mean", number(found["probe_null_bias"].mean()), "0.0124"),
        ("and its 95th percentile", number(found["probe_null_bias_95"].mean()), "0.0413"),
    )


def context_size(found: Findings) -> Iterator[Compared]:
    yield settings("By context size", found, {"R_T": "probe_r_t", "X_sep share": "x_sep_share"})
    r_t, shares = found["probe_r_t"].groupby(level=["model", "table"]), found.each("x_sep_share")
    published = {128: "0.80 to 0.96", 256: "0.72 to 0.91", 512: "0.67 to 0.91"}
    yield claims(
        ("largest factor by which R_T varies with the rows", number((r_t.max() / r_t.min()).max()), "2.4"),
        *(
            (f"X_sep share over the contexts of {rows} rows", span(values), published.get(rows, "-"))
            for rows, values in shares.groupby(level="rows")
        ),
    )
