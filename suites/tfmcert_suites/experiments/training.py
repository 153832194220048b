"""What training adds: random copies, and copies with matched entropy."""

from collections.abc import Iterator

from tfmcert.report.experiment import Findings, by_setting
from tfmcert_suites.experiments.fairness import Compared
from tfmcert_suites.experiments.tables import across, claims, number, ranges, settings, span, tally

PAIR = ["model", "table"]


def random_copies(found: Findings) -> Iterator[Compared]:
    shares = found.each("x_sep_share")
    yield settings(
        "Over the copies",
        found,
        {
            "copies": by_setting(shares).size(),
            "X_sep share": ranges(shares),
            "largest query": by_setting(found.by_query("x_sep_share")).max(),
            "X_sep / gradient": ranges(found.each("x_sep_over_gradient")),
            "A_T / gradient": found["a_t_over_gradient"],
            "Δperm, naive": ranges(found.each("delta_perm")),
            "NMSE": found["nmse"],
        },
    )
    trained, random, unit = map(found.variant, ("trained", "paper's recipe", "unit gains"))
    naive = random.each("delta_perm").groupby(level=PAIR).agg(["min", "max"])
    naive = naive.join(across(trained["delta_perm"], *PAIR).rename("trained"), how="inner")
    yield claims(
        ("trained: lowest X_sep share of a query", number(trained.by_query("x_sep_share").min()), "0.295"),
        ("trained: X_sep share", span(trained["x_sep_share"]), "0.44 to 0.98"),
        ("trained: X_sep / gradient", span(trained["x_sep_over_gradient"]), "2.49 to 21.7"),
        ("copies: highest X_sep share", number(random.each("x_sep_share").max()), "0.017"),
        ("copies: highest of a query", number(random.by_query("x_sep_share").max()), "0.034"),
        (
            "copies: highest X_sep / gradient",
            span(by_setting(random.each("x_sep_over_gradient")).max()),
            "0.037 to 0.32",
        ),
        ("copies: mean A_T / gradient", span(random["a_t_over_gradient"]), "2.0 to 2.3"),
        (
            "trained Δperm lies within the copies'",
            tally(naive["trained"].between(naive["min"], naive["max"])),
            "8 of 8",
        ),
        ("unit gains: X_sep share", span(unit.each("x_sep_share")), "not tried"),
        ("unit gains: highest of a query", number(unit.by_query("x_sep_share").max()), "not tried"),
    )


def attention_entropy(found: Findings) -> Iterator[Compared]:
    yield settings(
        "Over the copies; entropies are in nats",
        found,
        {
            "X_sep share": ranges(found.each("x_sep_share")),
            "X_sep / gradient": ranges(found.each("x_sep_over_gradient")),
            "entropy before": "entropy_before",
            "after": "entropy_after",
            "trained": "entropy_target",
            "worst call's gap": by_setting(found.each("entropy_largest_gap")).max(),
        },
    )
    matched, published = found.variant("matched"), {"tabicl-v2": "0.16", "tabpfn-v2.6": "0.004"}
    described = matched.where(lambda setting: setting.model.startswith("tabdpt"))
    within = matched.where(lambda setting: not setting.model.startswith("tabdpt"))
    highest = matched.each("x_sep_share").groupby(level="model", sort=False).max()
    yield claims(
        *(
            (f"matched copies of {m}: highest X_sep share", number(v), published.get(m, "-"))
            for m, v in highest.items()
        ),
        ("matched copies: highest X_sep / gradient", number(within.each("x_sep_over_gradient").max()), "1.33"),
        ("TabDPT: the worst call's gap in entropy", number(described.each("entropy_largest_gap").max()), "unmatched"),
        ("trained: X_sep share", span(found.variant("trained")["x_sep_share"]), "0.44 to 0.98, of five models"),
    )
