"""`tfmcert certify`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfmcert.cli import options as o
from tfmcert.cli.running import measure_now
from tfmcert.cli.terminal import print_json, print_table, say
from tfmcert.errors import InputError, TfmcertError
from tfmcert.verdict import MEANING

if TYPE_CHECKING:
    from tfmcert.measure.setting import Setting
    from tfmcert.report.summary import Summary

LARGEST_SOURCES = 10


def certify(
    context: typer.Context,
    model: o.ModelName,
    data: o.Data,
    target: o.Target = None,
    weights: o.Weights = o.DEFAULT.weights,
    task: o.Task = o.DEFAULT.task,
    option: o.EstimatorOptions = None,
    rows: o.Rows = o.DEFAULT.rows,
    contexts: o.Contexts = o.DEFAULT.contexts,
    queries: o.Queries = o.DEFAULT.queries,
    seed: o.Seed = o.DEFAULT.seed,
    method: Annotated[str, typer.Option(help="exact, sketch or black-box; for classes, black-box.")] = o.DEFAULT.method,
    beside: Annotated[str | None, typer.Option(help="Other weights to certify on the same contexts.")] = None,
    attention: Annotated[bool, typer.Option("--attention", help="Also block the attention scores (exact).")] = False,
    sources: Annotated[bool, typer.Option("--sources", help="Split the interaction by layer (exact).")] = False,
    first_order: Annotated[bool, typer.Option("--first-order", help="Add the permutation statistics.")] = False,
    computation: Annotated[bool, typer.Option("--computation", help="Describe the joint residual (exact).")] = False,
    bumps: Annotated[bool, typer.Option("--bumps", help="Add the paper's bump test (black-box).")] = False,
    engine: Annotated[str, o.declared("engine")] = o.DEFAULT.engine,
    products: Annotated[int, o.declared("products")] = o.DEFAULT.products,
    stop_above: Annotated[float | None, o.declared("stop_above")] = o.DEFAULT.stop_above,
    budget: Annotated[int, o.declared("budget")] = o.DEFAULT.budget,
    memory: o.Memory = None,
    device: o.Device = o.DEFAULT.device,
    as_json: o.Json = False,
) -> None:
    """Decide whether a model processes its context labels jointly."""
    from tfmcert.measure.options import Options
    from tfmcert.report.summary import Summary

    if method.lower() == "none":
        raise InputError("a verdict needs the method exact, sketch or black-box")
    extras = {"attention": attention, "sources": sources, "first-order": first_order, "bumps": bumps}
    extras["computation"] = computation
    options = o.typed(context, *(Options.model_fields.keys() & context.params.keys() - {"weights"}))
    options["measurements"] = [name for name, asked in extras.items() if asked]
    if option:
        options["estimator"] = o.estimator_options(option)
    if (task or "").lower() == "classification":
        options.setdefault("method", "black-box")
    settings = [o.setting_from(model, data, target, one, **options) for one in (weights, beside) if one is not None]
    summaries = list(map(Summary, measure_now(*settings, memory=memory)))
    if as_json:
        first, *others = map(_as_json, summaries)
        print_json(first | ({"beside": others[0]} if others else {}))
    else:
        _show(settings[0], summaries)
    if any(summary.verdict == "undecided" for summary in summaries):
        raise typer.Exit(TfmcertError.exit_code)


def _as_json(summary: "Summary") -> dict[str, Any]:
    first = summary.records[0]
    assert first.inputs is not None
    return {
        "model": first.model,
        "dataset": first.dataset,
        "weights": first.inputs.weights,
        "method": first.inputs.options["method"],
        "engine": summary.engine,
        "verdict": summary.verdict,
        "reason": summary.reason,
        "meaning": summary.verdict and MEANING[summary.verdict],
        **dict.fromkeys(["a_t_share", "x_sep_share", "nmse"]),
        **summary.figures,
        **({"sources": [vars(source) for source in summary.sources]} if summary.sources else {}),
        "packages": first.inputs.packages,
        "contexts": [
            record.model_dump(
                include={"context", "result", "warnings", "seconds"},
                exclude={"result": {"fingerprint": True, "readings": True, "details": {"pictures", "sources"}}},
            )
            for record in summary.records
        ],
    }


def _show(setting: "Setting", summaries: list["Summary"]) -> None:
    from tfmcert.report.summary import comparison
    from tfmcert.report.text import count

    how = " and ".join(dict.fromkeys(summary.engine or setting.method for summary in summaries))
    say(f"{setting.name}: {count(setting.contexts, 'context')} of {setting.rows} rows, "
        f"{count(setting.queries, 'query', 'queries')} each, by {how}", "")  # fmt: skip
    print_table(["weights", *(summary.weights for summary in summaries)], comparison(summaries))
    for summary in summaries:
        if summary.sources:
            say("", f"Where the joint residual arises ({summary.weights}); shares sum to one and may be negative:", "")
            largest = sorted(summary.sources, key=lambda source: -abs(source.share))[:LARGEST_SOURCES]
            print_table(["layer", "operation", "share"], [[s.layer, s.kind, f"{s.share:.3f}"] for s in largest], 2)
            say("", "In all: " + ", ".join(f"{kind} {share:.3f}" for kind, share in summary.sources_by_kind.items()))
    say()
    for verdict, summary in {summary.verdict: summary for summary in summaries if summary.verdict}.items():
        say(f"{verdict}: {MEANING[verdict]}" + (f" Cause: {summary.reason}." if verdict == "undecided" else ""))
