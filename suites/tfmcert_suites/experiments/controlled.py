"""The small transformers that differ in how the labels are wired in (appendix C.5)."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from tfmcert.measure.declarations import Plot
from tfmcert.report.experiment import Findings, by_setting
from tfmcert_suites.experiments.fairness import Compared, Match
from tfmcert_suites.experiments.tables import claims, listed, number, settings, spread
from tfmcert_suites.paper.controlled import PREFIX

COLUMNS = {
    "MSE": "mse",
    "X_sep share": "x_sep_share",
    "Δperm": "ambient_delta_perm",
    "off-diagonal": "ambient_off_diagonal_ratio",
    "fall with the scores blocked": "ambient_drop_curvature",
}
INFERRED = "The task is inferred from the paper's errors, so agreeing with those is no evidence"


@dataclass(frozen=True)
class Regime:
    """The runs under one kind of noise."""

    found: Findings
    outliers: str

    def runs(self, wiring: str) -> Findings:
        return self.found.where(
            lambda setting: setting.model == PREFIX + wiring and setting.data.endswith(self.outliers)
        )

    def of(self, wiring: str, figure: str) -> str:
        return spread(self.runs(wiring).each(figure))

    def over_token(self, wiring: str) -> str:
        return number(pd.Series([self.runs(wiring)["mse"].mean()]).div(self.runs("token")["mse"].mean())[0])


def _each_seed(found: Findings) -> Compared:
    seeds = {label: by_setting(found.each(name)).agg(listed) for label, name in COLUMNS.items()}
    return settings("Each seed", found, {"parameters": "parameters", **seeds})


def controlled_models(found: Findings) -> Iterator[Compared | Plot]:
    yield _each_seed(found)
    symmetric, clean = Regime(found, "symmetric"), Regime(found, "gaussian")
    of, over_token = symmetric.of, symmetric.over_token
    untrained = symmetric.runs("token").series(lambda result: [result.details["training"][0]["delta_perm"]])
    yield claims(
        ("token injection: MSE", of("token", "mse"), "0.0198 ± 0.0009"),
        ("score-blocked over token injection", over_token("score-blocked"), "1.09"),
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
        ("no outliers: MSE of token injection", clean.of("token", "mse"), "0.0145"),
        ("no outliers: value-only over token injection", clean.over_token("value-only"), "1.48"),
        ("no outliers: Δperm of token injection", clean.of("token", "ambient_delta_perm"), "0.85 ± 0.50"),
        title=f"Under symmetric outliers, unless it says otherwise. {INFERRED}",
        needs=Match.SOME_SETTINGS,
    )
    yield _curves(found)


def controlled_extension(found: Findings) -> Iterator[Compared | Plot]:
    yield _each_seed(found)
    symmetric, one_sided, fall = Regime(found, "symmetric"), Regime(found, "one_sided"), "ambient_drop_curvature"
    yield claims(
        ("symmetric: score-blocked over token injection", symmetric.over_token("score-blocked"), "1.05"),
        ("symmetric: label-linear over token injection", symmetric.over_token("label-linear"), "1.91"),
        ("symmetric: slim over token injection", symmetric.over_token("slim"), "within 1.20"),
        ("symmetric: curvature through the scores, token", symmetric.of("token", fall), "0.914"),
        ("symmetric: curvature through the scores, value-only", symmetric.of("value-only", fall), "0.829"),
        ("one-sided: score-blocked over token injection", one_sided.over_token("score-blocked"), "1.08"),
        ("one-sided: label-linear over token injection", one_sided.over_token("label-linear"), "2.42"),
        ("one-sided: curvature through the scores, token", one_sided.of("token", fall), "0.931"),
        ("one-sided: curvature through the scores, value-only", one_sided.of("value-only", fall), "0.986"),
        title=f"Over the seeds. {INFERRED}",
        needs=Match.SOME_SETTINGS,
    )
    yield _curves(found)


def _curves(found: Findings) -> Plot:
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
    return Plot("The descriptors through training, averaged over the seeds", figure)
