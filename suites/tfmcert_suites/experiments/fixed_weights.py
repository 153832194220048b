"""How close maps with fixed or simply adapted weights come to the models (appendix C.6)."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from tfmcert.measure.declarations import Plot
from tfmcert.report.experiment import Findings
from tfmcert_suites.experiments.fairness import Compared
from tfmcert_suites.experiments.tables import claims, listed, number, settings, span, tally

SMOOTHERS = {
    "Gaussian ridge": "comparator_gaussian_ridge",
    "dot-product ridge": "comparator_dot_product_ridge",
    "neighbours": "comparator_nearest_neighbours",
    "local-linear": "comparator_local_linear",
}
STABLE_ORDERS = (1.5, 2.5)


def surrogates(found: Findings) -> Iterator[Compared | Plot]:
    wild = {"task": "r2_task", "Rademacher": "r2_rademacher", "Mammen": "r2_mammen"}
    others = {"permutation": "r2_permutation", "Nadaraya-Watson": "r2_nadaraya_watson"}
    yield settings("Table 10, held-out R²", found, wild | others)
    yield settings("The Taylor remainder", found, {"over the change": "taylor_remainder", "order": "taylor_order"})
    replaced = found.variant("replacement")
    panel = pd.DataFrame(
        {
            "r2": replaced["replacement_r2"],
            "cost": replaced["replacement_nmse"] - replaced["replacement_model_nmse"],
            "advantage": replaced["comparator_best_of_three"] - replaced["replacement_model_nmse"],
        }
    )
    columns = {"R²": panel["r2"], "rise in NMSE": panel["cost"], "advantage over smoothers": panel["advantage"]}
    yield settings("Replacing the model by its permutation surrogate", found, columns)

    table_10 = found.where(lambda setting: setting.label != "superconduct")
    real = found.where(lambda setting: not setting.label.startswith("synthetic_mi"))
    schemes = pd.DataFrame({label: real[name] for label, name in wild.items()})
    correlations = panel.corr(min_periods=3)["advantage"]
    unstable = ~table_10["taylor_order"].between(*STABLE_ORDERS)
    yield claims(
        ("median R², task-preserving", number(table_10["r2_task"].median()), "0.723"),
        ("median R², permutations", number(table_10["r2_permutation"].median()), "0.48"),
        ("R² of the Nadaraya-Watson control", span(found["r2_nadaraya_watson"]), "1.0000"),
        ("real tables: median R², resampled", number(schemes["task"].median()), "0.708"),
        ("Rademacher", number(schemes["Rademacher"].median()), "0.752"),
        ("Mammen", number(schemes["Mammen"].median()), "0.771"),
        ("median span of the three", number((schemes.max(axis=1) - schemes.min(axis=1)).median()), "0.097"),
        ("replacement raises the error", tally(panel["cost"] > 0), "21 of 21"),
        # The figure's caption can be read as either of the next two.
        ("correlation of the advantage with the rise in NMSE", number(correlations["cost"]), "-0.03, or the next"),
        ("correlation of the advantage with 1 - R²", number(-correlations["r2"]), "-0.03, or the last"),
        ("TabDPT's R² from 200 draws", listed(found.variant("200 draws")["replacement_r2"]) or "-", "-0.92, -3.18"),
        ("Taylor remainders that are unstable (here: not of order two)", tally(unstable), "2 of 12"),
    )
    if len(panel):
        yield Plot("Figure 3", _figure_3(panel))


def _figure_3(panel: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    fidelity, cost, relation = figure.subplots(1, 3)
    tables = list(dict.fromkeys(panel.index.get_level_values("table")))
    for (model, weights), rows in panel.groupby(level=["model", "weights"], sort=False):
        places = [tables.index(table) for table in rows.index.get_level_values("table")]
        fidelity.plot(rows["r2"], places, "o", label=f"{model}, {weights}")
        cost.plot(rows["cost"], places, "o")
        relation.plot(1 - rows["r2"], rows["advantage"], "o")
    for axes in (fidelity, cost):
        axes.set_yticks(range(len(tables)), tables, parse_math=False)
        axes.set_ylim(len(tables) - 0.5, -0.5)
        axes.locator_params(axis="x", nbins=5)
        axes.grid(axis="y", color="0.9")
    fidelity.set(title="(a) Fidelity of the surrogate", xlabel="held-out R²")
    cost.set(title="(b) Cost of replacing the model", xlabel="rise in NMSE")
    cost.axvline(0, color="0.6")
    relation.set(
        title="(c) Error and advantage", xlabel="1 - R²", ylabel="best of three smoothers' NMSE less the model's"
    )
    relation.axhline(0, color="0.6")
    for text in figure.legend(loc="outside lower center", ncols=3, frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def comparators(found: Findings) -> Iterator[Compared]:
    yield settings(
        "Held-out NMSE", found, {"model": "replacement_model_nmse", **SMOOTHERS, "surrogate": "replacement_nmse"}
    )
    model, best = found["replacement_model_nmse"], found["comparator_best"]
    yield claims(
        ("the best smoother is within 10% of the model", tally(best <= 1.1 * model), "9 of 28"),
        ("its median NMSE less the model's", number((best - model).median()), "0.066"),
        ("the ridge surrogate is worse than it", tally(found["replacement_nmse"] > best), "27 of 28"),
    )


def local_model(found: Findings) -> Iterator[Compared]:
    yield settings(
        "The fitted local model",
        found,
        {
            "R², predictions": "local_r2",
            "R², sensitivities": "local_sensitivity_r2",
            "bandwidth": "local_bandwidth",
            "gain": "local_gain",
            "iterated R²": "local_iterated_r2",
            "rounds": "local_rounds",
            "its Δperm": "local_delta_perm",
            "the model's": "delta_perm",
        },
    )
    fit, construction = found.variant("fit"), found.variant("construction")
    yield claims(
        # The paper does not say which of the two it fits.
        ("median held-out R² of the sensitivities", number(fit["local_sensitivity_r2"].median()), "0.02, or the next"),
        ("median held-out R² of the predictions", number(fit["local_r2"].median()), "0.02, or the last"),
        ("on a map of the same class", number(fit["local_class_r2"].median()), "about 1"),
        ("the iterated variant selects one round", tally(fit["local_rounds"] == 1), "8 of 9"),
        ("its median R²", number(fit["local_iterated_r2"].median()), "no better"),
        (
            "construction: its Δperm over the model's",
            span(construction["local_delta_perm"] / construction["delta_perm"]),
            "similar profile",
        ),
    )
