"""`tfmcert certify`."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfmcert.cli import options as o
from tfmcert.cli.terminal import note, print_json, print_table, progress_bar, say
from tfmcert.errors import TfmcertError
from tfmcert.verdict import MEANING

if TYPE_CHECKING:
    from tfmcert.report.summary import Summary
    from tfmcert.runs.settings import Setting

LARGEST_SOURCES = 10


def certify(
    model: Annotated[
        str,
        typer.Argument(help="A name from `tfmcert models`; with --method black-box, also module:attribute."),
    ],
    data: o.Data,
    target: o.Target = None,
    weights: o.Weights = "pretrained",
    rows: o.Rows = 256,
    contexts: o.Contexts = 3,
    queries: o.Queries = 4,
    seed: o.Seed = 0,
    method: Annotated[str, typer.Option(help="exact, sketch or black-box.")] = "exact",
    beside: Annotated[str | None, typer.Option(help="Other weights to certify on the same contexts.")] = None,
    attention: Annotated[bool, typer.Option("--attention", help="Also block the attention scores (exact).")] = False,
    sources: Annotated[bool, typer.Option("--sources", help="Split the interaction by layer (exact).")] = False,
    first_order: Annotated[bool, typer.Option("--first-order", help="Add the permutation statistics.")] = False,
    bumps: Annotated[bool, typer.Option("--bumps", help="Add the paper's bump test (black-box).")] = False,
    engine: Annotated[str, typer.Option(help="auto, one-pass or columns (exact).")] = "auto",
    products: Annotated[int, typer.Option(help="Hessian products per query, at least 8 (sketch).")] = 32,
    stop_above: Annotated[
        float | None,
        typer.Option(help="Stop once the proven X_sep clears this; 0 for just a verdict (sketch)."),
    ] = None,
    budget: Annotated[int, typer.Option(help="Fits per context, at least 24 (black-box).")] = 40,
    memory: o.Memory = None,
    device: o.Device = "cpu",
    as_json: o.Json = False,
) -> None:
    """Decide whether a model processes its context labels jointly."""
    extras = {"attention": attention, "sources": sources, "first-order": first_order, "bumps": bumps}
    shared = dict(rows=rows, contexts=contexts, queries=queries, seed=seed, device=device, method=method)
    tuning = dict(engine=engine, products=products, stop_above=stop_above, budget=budget)
    measurements = [name for name, asked in extras.items() if asked]
    settings = [
        o.setting_from(model, data, target, choice, measurements=measurements, **shared, **tuning)
        for choice in (weights, beside)
        if choice is not None
    ]
    with redirect_stdout(sys.stderr):  # whatever an estimator prints
        summaries = _measure(settings, o.memory_bytes(memory))
    if as_json:
        first, *others = map(_as_json, summaries)
        print_json(first | ({"beside": others[0]} if others else {}))
    else:
        _show(settings[0], summaries)
    if any(summary.verdict == "undecided" for summary in summaries):
        raise typer.Exit(TfmcertError.exit_code)


def _measure(settings: list["Setting"], memory: int | None) -> list["Summary"]:
    from tfmcert.progress import part
    from tfmcert.report.summary import Summary
    from tfmcert.runs.results import Request
    from tfmcert.runs.unit import Bench, Unit, context_for, table_for

    table = table_for(settings[0])
    contexts = [context_for(table, settings[0], index) for index in range(settings[0].contexts)]
    bench, summaries = Bench(), []
    with progress_bar(settings[0].name) as progress:
        for position, setting in enumerate(settings):
            records = []
            for index, context in enumerate(contexts):
                stage = part(part(progress, position, len(settings)), index, len(contexts))
                record = bench.do(Unit(setting, index, context), Request(memory, stage, with_fingerprint=False)).record
                assert record is not None
                records.append(record)
            summaries.append(Summary(records))
    for warning in dict.fromkeys(w for summary in summaries for record in summary.records for w in record.warnings):
        note(f"warning: {warning}")
    return summaries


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
        "meaning": MEANING[summary.verdict],
        **dict.fromkeys(["a_t_share", "x_sep_share", "nmse"]),
        **summary.figures,
        **({"sources": [vars(source) for source in summary.sources]} if summary.sources else {}),
        "packages": first.inputs.packages,
        "contexts": [
            record.model_dump(
                include={"context", "result", "warnings", "seconds"},
                exclude={"result": {"fingerprint": True, "details": {"pictures", "sources"}}},
            )
            for record in summary.records
        ],
    }


def _show(setting: "Setting", summaries: list["Summary"]) -> None:
    from tfmcert.report.summary import comparison
    from tfmcert.report.text import count

    how = " and ".join(dict.fromkeys(summary.engine or setting.method for summary in summaries))
    say(f"{setting.name}: {count(setting.contexts, 'context')} of {setting.rows} rows, "
        f"{count(setting.queries, 'query', 'queries')} each, by {how}\n")  # fmt: skip
    print_table(["weights", *(summary.weights for summary in summaries)], comparison(summaries))
    for summary in summaries:
        if summary.sources:
            say(f"\nWhere the joint residual arises ({summary.weights}); shares sum to one and may be negative:\n")
            largest = sorted(summary.sources, key=lambda source: -abs(source.share))[:LARGEST_SOURCES]
            print_table(["layer", "operation", "share"], [[s.layer, s.kind, f"{s.share:.3f}"] for s in largest], 2)
            say("\nIn all: " + ", ".join(f"{kind} {share:.3f}" for kind, share in summary.sources_by_kind.items()))
    say()
    for verdict, summary in {summary.verdict: summary for summary in summaries}.items():
        say(f"{verdict}: {MEANING[verdict]}" + (f" Cause: {summary.reason}." if verdict == "undecided" else ""))
