"""The measurements that a grid can add to a certificate: what each is given, and how its figures are named."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from tfmcert.certification.certify import Certification, certify
from tfmcert.certification.permutations import permutation_statistics
from tfmcert.certification.validation import validate
from tfmcert.data import synthetic
from tfmcert.data.contexts import Context
from tfmcert.data.features import encode_features
from tfmcert.derivatives.products import LabelFunction, predictions_at
from tfmcert.errors import AssumptionError, InputError
from tfmcert.geometry.manifold import Array, standardize
from tfmcert.measurements import surrogates
from tfmcert.measurements.local_model import fit_local_model
from tfmcert.measurements.patching import patch_scores
from tfmcert.measurements.probing import probe
from tfmcert.measurements.readout import before_the_head
from tfmcert.measurements.second_differences import second_differences
from tfmcert.measurements.smoothers import compare
from tfmcert.models.model import LabelMap, replay_of
from tfmcert.progress import Progress, silent
from tfmcert.runs.settings import Measurement, Setting

TEST_ROWS = 300
"""Of the held-out ones, for the comparators and the surrogate replacement."""

Measured = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """A label map at its labels. Only an adapted model's own map comes with its context."""

    g: LabelFunction
    y: torch.Tensor
    setting: Setting
    context: Context | None = None
    memory: int | None = None
    progress: Progress = silent

    def certify(self, g: LabelFunction, *, attention: bool = False, sources: bool = False) -> Certification:
        """By the setting's method."""
        options = self.setting.model_dump(include={"method", "engine", "products", "stop_above", "seed"})
        return certify(
            g, self.y, attention=attention, sources=sources, memory=self.memory, progress=self.progress, **options
        )

    def adapted(self, measurement: Measurement) -> tuple[LabelMap, Context]:
        if not isinstance(self.g, LabelMap) or self.context is None:
            raise InputError(f"{measurement} needs an adapted model, and no match_entropy")
        return self.g, self.context


def prefixed(prefix: str, measured: Any) -> Measured:
    return {f"{prefix}_{name}": value for name, value in asdict(measured).items()}


def _readout_head(case: Case) -> Measured:
    g, _ = case.adapted("readout-head")
    replay = replay_of(g)
    if replay.logits is None or replay.head is None:
        raise InputError(f"{g.model.name} has no nonlinear head, so its certificates are already those of its output")
    found = case.certify(before_the_head(replay.logits, replay.head, case.y))
    if found.verdict == "undecided":
        raise AssumptionError(f"before the head, {found.reason}")
    shares = {"head_a_t_share": found.a_t_share, "head_x_sep_share": found.x_sep_share}
    return {"head_joint": found.verdict == "joint", **(shares if case.setting.stop_above is None else {})}


def _attention_patch(case: Case) -> Measured:
    g, context = case.adapted("attention-patch")
    truth = context.y_held_out[: case.setting.queries]
    found = patch_scores(g, case.y, lambda z: float(np.mean((g.to_raw(z) - truth) ** 2)), case.setting.seed)
    return prefixed("patch", found)


def _in_raw_units(g: LabelMap) -> surrogates.Predict:
    """What the package does with any labels: standardize them, call the network, and scale back."""
    labels = g.labels
    spread = float(labels.double().std(correction=0))  # under one where a package divides by the sample deviation

    def predict(raw: Array) -> Array:
        return raw.mean() + raw.std() / spread * predictions_at(
            g, torch.as_tensor(standardize(raw) * spread).to(labels)
        )

    return predict


def _surrogates(case: Case) -> Measured:
    (g, context), setting = case.adapted("surrogates"), case.setting
    X, X_held_out = encode_features(context.X, context.X_held_out)
    if (known := synthetic.MULTI_INDEX.get(setting.data)) and setting.target is None:
        task = surrogates.Task(known.signal(X), synthetic.NOISE)
    else:
        task = surrogates.fitted_task(X, context.y, X_held_out, context.y_held_out)
    found = surrogates.fidelity(
        _in_raw_units(g), X, context.y, X_held_out[: setting.queries], task, setting.draws, setting.seed, case.progress
    )
    return prefixed("r2", found)


def _replacement(case: Case) -> Measured:
    (g, context), setting = case.adapted("replacement"), case.setting
    predict = _in_raw_units(g.model.label_map(context.X, context.y, context.X_held_out[:TEST_ROWS]))
    truth = context.y_held_out[:TEST_ROWS]
    found = surrogates.replacement(predict, context.y, truth, setting.draws, setting.seed, case.progress)
    return prefixed("replacement", found)


def _comparators(case: Case) -> Measured:
    _, context = case.adapted("comparators")
    X, X_test = encode_features(context.X, context.X_held_out[:TEST_ROWS])
    return prefixed("comparator", compare(X, context.y, X_test, context.y_held_out[:TEST_ROWS]))


def _local_model(case: Case) -> Measured:
    g, context = case.adapted("local-model")
    X, X_query = encode_features(context.X, context.X_query)
    return prefixed("local", fit_local_model(g, case.y, X, X_query, case.setting.draws, case.setting.seed))


ANALYSES: dict[Measurement, Callable[[Case], Measured]] = {
    "validation": lambda c: prefixed("validation", validate(c.g, c.y, c.setting.seed, c.progress)),
    "first-order": lambda c: asdict(permutation_statistics(c.g, c.y, seed=c.setting.seed)),
    "probes": lambda c: prefixed("probe", probe(c.g, c.y, c.setting.probes, c.setting.seed, c.progress)),
    "forward-differences": lambda c: prefixed("forward", second_differences(c.g, c.y, c.setting.seed)),
    "readout-head": _readout_head,
    "attention-patch": _attention_patch,
    "surrogates": _surrogates,
    "replacement": _replacement,
    "comparators": _comparators,
    "local-model": _local_model,
}
