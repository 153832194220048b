"""What training adds: random copies, copies with matched entropy, and the controlled models."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from tfmcert.measure.panels import Plot, Sheet
from tfmcert.report.findings import Findings, by_setting
from tfmcert_suites.experiments.tables import across, claims, number, ranges, settings, span, spread, tally
from tfmcert_suites.paper.controlled import PREFIX

PAIR = ["model", "table"]


def random_copies(found: Findings) -> Iterator[Sheet]:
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


def attention_entropy(found: Findings) -> Iterator[Sheet]:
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
    highest = matched.each("x_sep_share").groupby(level="model", sort=False).max()
    yield claims(
        *(
            (f"matched copies of {m}: highest X_sep share", number(v), published.get(m, "-"))
            for m, v in highest.items()
        ),
        ("matched copies: highest X_sep / gradient", number(matched.each("x_sep_over_gradient").max()), "1.33"),
        ("trained: X_sep share", span(found.variant("trained")["x_sep_share"]), "0.44 to 0.98"),
    )


def controlled_models(found: Findings) -> Iterator[Sheet | Plot]:
    columns = {
        "MSE": "mse",
        "X_sep share": "x_sep_share",
        "Δperm": "ambient_delta_perm",
        "off-diagonal": "ambient_off_diagonal_ratio",
        "through scores": "ambient_through_scores",
    }
    over_seeds = {label: by_setting(found.each(name)).agg(spread) for label, name in columns.items()}
    yield settings("Mean and deviation over the seeds", found, {"parameters": "parameters", **over_seeds})

    def run(wiring: str, noise: str = "symmetric") -> Findings:
        return found.where(lambda setting: (setting.model, setting.data) == (PREFIX + wiring, f"gp_{noise}"))

    def of(wiring: str, figure: str, noise: str = "symmetric") -> str:
        return spread(run(wiring, noise).each(figure))

    def over_token(wiring: str, noise: str = "symmetric") -> str:
        return number(pd.Series([run(wiring, noise)["mse"].mean()]).div(run("token", noise)["mse"].mean())[0])

    untrained = run("token").series(lambda result: [result.details["training"][0]["delta_perm"]])
    yield claims(
        ("token injection: MSE", of("token", "mse"), "0.0198 ± 0.0009"),
        ("score-blocked over token injection", over_token("score-blocked"), "1.09"),
        ("slim over token injection", over_token("slim"), "within 1.20"),
        ("label-linear over token injection", over_token("label-linear"), "1.96"),
        ("no LayerNorm over token injection", over_token("no-layernorm"), "1.08"),
        ("token injection: X_sep share", of("token", "x_sep_share"), "0.243 ± 0.080"),
        ("score-blocked: X_sep share", of("score-blocked", "x_sep_share"), "0.085 ± 0.145"),
        ("token injection: Δperm untrained", spread(untrained), "0.35"),
        ("token injection: Δperm trained", of("token", "ambient_delta_perm"), "1.38 ± 0.29"),
        ("token injection: off-diagonal ratio", of("token", "ambient_off_diagonal_ratio"), "0.44 to 0.50"),
        ("its off-diagonal drop, scores blocked", of("token", "ambient_drop_scores"), "0.92 ± 0.02"),
        ("LayerNorm statistics blocked", of("token", "ambient_drop_statistics"), "0.85"),
        ("both blocked", of("token", "ambient_drop_both"), "0.98"),
        ("no LayerNorm: off-diagonal ratio", of("no-layernorm", "ambient_off_diagonal_ratio"), "0.41"),
        ("no LayerNorm: its drop, scores blocked", of("no-layernorm", "ambient_drop_scores"), "0.97"),
        ("token injection: curvature through the scores", of("token", "ambient_through_scores"), "0.914"),
        ("value-only: curvature through the scores", of("value-only", "ambient_through_scores"), "0.829"),
        title="Beside the paper, under symmetric contamination",
    )
    yield claims(
        ("Gaussian: MSE of token injection", of("token", "mse", "gaussian"), "0.0145"),
        ("Gaussian: value-only over token injection", over_token("value-only", "gaussian"), "1.48"),
        ("Gaussian: Δperm of token injection", of("token", "ambient_delta_perm", "gaussian"), "0.85 ± 0.50"),
        ("one-sided: score-blocked over token injection", over_token("score-blocked", "one_sided"), "1.08"),
        ("one-sided: label-linear over token injection", over_token("label-linear", "one_sided"), "2.42"),
        ("one-sided: through the scores, token", of("token", "ambient_through_scores", "one_sided"), "0.931"),
        ("one-sided: through the scores, value-only", of("value-only", "ambient_through_scores", "one_sided"), "0.986"),
        title="Under the other noise regimes",
    )
    yield Plot("The descriptors through training, averaged over the seeds", _curves(found))


def _curves(found: Findings) -> Figure:
    points = pd.DataFrame(
        point | {"wiring": finding.setting.model.removeprefix(PREFIX), "table": finding.setting.label}
        for finding in found.found
        for point in finding.result.details.get("training", [])
    )
    titles = {"mse": "held-out MSE", "delta_perm": "Δperm", "off_diagonal_ratio": "off-diagonal ratio"}
    regimes = list(points.groupby("table", sort=False)) if len(points) else []
    figure = Figure(figsize=(12, 3.4 * max(1, len(regimes))), layout="constrained")
    for row, (table, regime) in enumerate(regimes):
        for column, (name, title) in enumerate(titles.items()):
            axes = figure.add_subplot(len(regimes), len(titles), row * len(titles) + column + 1)
            for wiring, curves in regime.groupby("wiring", sort=False):
                axes.plot(curves.groupby("step")[name].mean(), marker=".", label=wiring)
            axes.set(xlabel="step", yscale="linear" if column else "log")
            axes.set_title(f"{title}, {table}", parse_math=False)
            if not column:
                axes.legend(frameon=False)
    return figure
