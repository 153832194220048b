"""What reaches an estimator's network, what its options for memory save, and which weights it must refuse."""

import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import SkipTest

import numpy as np
import torch

from tfmcert.contracts.case import Choice, Variant, declaring
from tfmcert.contracts.options import IS_MEMBERS, SMALL_BATCH
from tfmcert.contracts.profile import variants
from tfmcert.contracts.specimen import Specimen
from tfmcert.contracts.tables import QUERIES, take
from tfmcert.contracts.trial import Trial, Violation
from tfmcert.derivatives import counter

_DECLARED: list[Choice] = []
network = partial(declaring, _DECLARED, "network")
bounded = declaring(_DECLARED, "memory", "own")
SMALL_NETWORK = 2**24
"""The bytes of weights up to which 200,000 queries take seconds."""


def watching(method: Callable[..., Any], Q: Any, call: dict[str, Any], note: Callable[..., Any]) -> list[Any]:
    """What `note(module, inputs, output, depth)` makes of every call of a torch module during a prediction."""
    notes, entered = list[Any](), list[None]()

    def leave(module: Any, inputs: Any, keywords: Any, output: Any) -> None:
        entered.pop()
        tensors = [each for each in (*inputs, *keywords.values()) if torch.is_tensor(each) and each.is_floating_point()]
        notes.append(note(module, tensors, output, len(entered)))

    hooks = torch.nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(lambda *_: entered.append(None)),
        hooks.register_module_forward_hook(leave, with_kwargs=True),
    ):
        method(Q, **call)
    return [each for each in notes if each is not None]


def not_finite(module: Any, inputs: list[Any], output: Any, depth: int) -> int | None:
    """Minus infinity is how a mask says no."""
    return None if depth else sum(int((each.isnan() | each.isposinf()).sum()) for each in inputs)


def _watched(trial: Trial, model: Any, Q: Any, note: Callable[..., Any]) -> list[Any]:
    method = trial.tape.call("predict", getattr, model, "predict" if hasattr(model, "predict") else "transform")
    return trial.tape.call("seen", watching, method, trial.shown(Q, "Q"), trial.call(model), note)


# A new category may count as missing.
@network("inspect")(excludes=("missing", "invalid", "text", "discrete"), cost=0.7)
def finite(trial: Trial) -> None:
    """From a table of finite cells, only finite numbers reach the network."""
    seen = _watched(trial, trial.model, trial.logical[2], not_finite)
    if not seen or (sum(seen) and len(trial.choices) == 1):
        raise SkipTest("its network takes NaN by design" if seen else "it calls no torch module")
    trial.tape.write("assert not sum({0}), sum({0})", seen)
    if sum(seen):
        raise Violation("not finite", f"{sum(seen)} of the numbers that reach its network are not finite", sum(seen))


def distinct_embeddings(module: Any, inputs: list[Any], output: Any, depth: int, y: Any) -> int | None:
    """For a layer with weights whose input is the labels, in any units: how many distinct outputs they get."""
    if not inputs or not list(module.parameters(recurse=False)) or not torch.is_tensor(output):
        return None
    given = inputs[0].detach().double().cpu()
    if given.ndim < 2 or given.shape[-1] > 4 or not len(y) <= given[..., 0].numel() < 2 * len(y):
        return None
    correlations = np.corrcoef(y, given.reshape(-1, given.shape[-1])[: len(y)].numpy().T)[0, 1:]
    if not (np.abs(correlations) > 0.999).any():
        return None
    return len(output.detach().float().reshape(-1, output.shape[-1])[: len(y)].unique(dim=0))


def _with_members(trial: Trial, count: int) -> Trial:
    options = {name: count for name in trial.specimen.parameters if IS_MEMBERS(name) and "__" not in name}
    call = {name: count for name in trial.call(trial.specimen.example) if IS_MEMBERS(name)}
    members = Choice("options", f"{count}-members", "option", variant=Variant(options, call))
    return replace(trial, choices=[*trial.choices, members])


@network("own")(name="labels", task="regression", takes=("default",), plan="each", general=True)
def distinct_labels(trial: Trial) -> None:
    """Labels that differ in float32 still differ once the network has embedded them."""
    if trial.specimen.is_coarse:
        raise SkipTest("it was told to compute in 16 bits")
    trial, (X, y, Q) = _with_members(trial, 1), trial.table()
    y = np.sign(y - np.median(y)) + np.linspace(0, 0.004, len(y))
    seen = _watched(trial, trial.fitted(X, y), Q, partial(distinct_embeddings, y=y))
    if not seen:
        raise SkipTest("no torch module was seen to embed the labels")
    trial.tape.write("assert min({0}) >= {1}, {0}", seen, int(0.9 * len(y)))
    if min(seen) < int(0.9 * len(y)):
        detail = f"{len(y)} distinct labels in two tight groups get {min(seen)} distinct embeddings"
        raise Violation("merged", detail, 1 - min(seen) / len(y))


def peak_bytes(method: Callable[..., Any], *arguments: Any, **call: Any) -> Any:
    """Those of torch's tensors, or where there are none those of NumPy and Python."""
    if tensors := counter.count(lambda: method(*arguments, **call)).peak.total():
        return np.int64(tensors)
    tracemalloc.start()
    try:
        method(*arguments, **call)
        return np.int64(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def _peaks(trial: Trial, counts: tuple[int, int], **size: int) -> list[Any]:
    """The peak of a fit, and of predicting each number of queries."""
    tape, (X, y, Q) = trial.tape, trial.table(**size)
    model = trial.fitted(X, y)
    trial.read(model, trial.shown(Q, "Q"), y)
    peaks = [tape.call("peak", peak_bytes, tape.call("fit", getattr, model, "fit"), trial.shown(X, "X"), y)]
    predict, Q = tape.call("predict", getattr, model, "predict"), trial.shown(Q, "Q")
    many = (tape.call("Q", take, Q, tape.call("rows", np.resize, range(QUERIES), count)) for count in counts)
    return [*peaks, *(tape.call("peak", peak_bytes, predict, queries, **trial.call(model)) for queries in many)]


def _sized(trial: Trial, size: int) -> Trial:
    """With this value in place of the small batches' own."""

    def resized(options: Any) -> Any:
        if isinstance(options, dict):
            return {name: resized(value) for name, value in options.items()}
        return size if options == SMALL_BATCH else options

    def changed(variant: Variant) -> Variant:
        return replace(variant, **{part: resized(getattr(variant, part)) for part in ("options", "call", "settings")})

    return replace(trial, choices=[replace(each, variant=changed(each.variant)) for each in trial.choices])


@bounded(name="bounded", takes=("small-batches",), plan="each", cost=20)
def batches_bound_memory(trial: Trial) -> None:
    """A smaller batch takes less memory."""
    if not trial.has("small-batches"):
        raise SkipTest("no batch size is set")
    counts, rows = (4, 12), 40 if trial.specimen.weight_bytes else 400
    # The batches may be of members, and only alike ones may share a batch, so a few may show no saving.
    for members in (4 if any(map(IS_MEMBERS, trial.specimen.parameters)) else 2, 16):
        whole, small = (_peaks(_with_members(_sized(trial, size), members), counts, rows=rows) for size in (10**4, 1))
        growth = (whole[2] - whole[1]) / (counts[1] - counts[0])
        # They may be those of the fit, and a query that takes next to nothing leaves nothing to save.
        if whole[0] - small[0] > 0.1 * max(whole) or growth < 1024:
            return
        if (share := (small[2] - small[1]) / (whole[2] - whole[1])) < 0.9:
            return
    trial.tape.write("assert {} - {} < 0.9 * ({} - {})", small[2], small[1], whole[2], whole[1])
    detail = f"each query takes {growth:,.0f} bytes in one batch, and {share:.0%} of that in batches of one"
    raise Violation("memory", detail, float(share))


@bounded(name="levels-off", takes=("option", "route"), plan="search", cost=100)
def memory_levels_off(trial: Trial) -> None:
    """Where queries are answered in chunks, twice as many take little more memory."""
    if trial.specimen.weight_bytes > SMALL_NETWORK:
        raise SkipTest("200,000 queries would take this network many minutes")
    _, few, many = _peaks(_with_members(trial, 1), (2**16, 2**17), rows=16, columns=1)
    trial.tape.write("assert {} < 1.5 * {}", many, few)
    if many >= 1.5 * few:
        detail = f"{2**16:,} queries take {few / 2**20:.0f} MiB, and twice as many {many / 2**20:.0f} MiB"
        raise Violation("memory", detail, float(many / few))


def must_refuse(trial: Trial, variant: Variant) -> None:
    """Weights that are not for this estimator are refused, and do not load to predict nonsense."""
    wrong = replace(trial, choices=[Choice("options", "wrong", "option", variant=variant)])
    answers = trial.tape.given("taken", [])
    with trial.tape.attempt():
        trial.tape.method("", answers, "append", wrong.answer(*wrong.table()))
    trial.tape.call("", require_no_answers, answers)


def require_no_answers(answers: list[Any]) -> None:
    assert not answers, "it fits and predicts with these weights"


def network_of(specimen: Specimen) -> list[Choice]:
    declared = list(_DECLARED)
    for name, variant in variants(specimen.profile.wrong_weights).items():
        declare = declaring(declared, "network", "own")(name=f"refuses/{name}", plan="alone")
        declare(partial(must_refuse, variant=variant))
    return declared
