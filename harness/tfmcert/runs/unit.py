"""One unit of work: one context of one setting. It runs the same in this process and on a cluster's worker."""

import time
import warnings
from dataclasses import dataclass

import torch

from tfmcert.data.contexts import Context, draw_context
from tfmcert.data.sources import load_table
from tfmcert.data.table import Table
from tfmcert.errors import TfmcertError, TfmcertWarning, summary
from tfmcert.geometry.manifold import Array
from tfmcert.models.model import Model
from tfmcert.runs.black_box import measure_black_box
from tfmcert.runs.controlled import measure_controlled
from tfmcert.runs.records import Inputs, Record, Result
from tfmcert.runs.results import Request, measure_model
from tfmcert.runs.settings import Options, Setting
from tfmcert.runs.subjects import Controlled, Imported, Subject, load_subject, packages_of, platform_of, weights_of


@dataclass(frozen=True)
class Unit:
    setting: Setting
    index: int
    context: Context
    stored: str | None = None
    """The input digest of a finished record, which need not be made again if it still holds."""


@dataclass(frozen=True)
class Outcome:
    record: Record | None
    """None if the stored record still holds."""
    hessians: Array | None = None
    exit_code: int = 0


def table_for(setting: Setting) -> Table:
    classes = ":" in setting.model and Imported(setting.model).is_classifier
    return load_table(setting.data, setting.target, classes=classes)


def context_for(table: Table, setting: Setting, index: int) -> Context:
    return draw_context(table, setting.rows, setting.queries, setting.seed, index)


class Bench:
    """Does units one after another, keeping the last model loaded."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, str, str], Subject] = {}

    def subjects(self, setting: Setting) -> list[Subject]:
        """The setting's own, and then the one whose entropy it is matched to."""
        keys = [(setting.model, weights, setting.device) for weights in setting.all_weights]
        # First, so that models that are done with are never in memory beside the next.
        self._loaded = {key: subject for key, subject in self._loaded.items() if key in keys}
        for key in keys:
            if key not in self._loaded:
                self._loaded[key] = load_subject(*key)
        return [self._loaded[key] for key in keys]

    def do(self, unit: Unit, request: Request) -> Outcome:
        setting, started = unit.setting, time.perf_counter()
        subject, *references = self.subjects(setting)
        # The weights are named by their hash, not by where they lie.
        options = setting.model_dump(mode="json", include=set(Options.model_fields) - {"weights"})
        options["match_entropy"] = next((weights_of(other).model_dump() for other in references), None)
        inputs = Inputs(
            weights=weights_of(subject),
            packages=packages_of(subject),
            platform=platform_of(subject.device if isinstance(subject, Model) else "cpu"),
            context_digest=unit.context.digest,
            options=options | {"measurements": sorted(setting.wanted)},
        )
        # An imported estimator can depend on any code or file, so nothing shows that it is unchanged.
        if inputs.digest == unit.stored and not isinstance(subject, Imported):
            return Outcome(None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TfmcertWarning)
            result, hessians = _measure(subject, references, unit, request)
        record = Record(
            model=setting.model,
            dataset=setting.dataset,
            context=unit.index,
            inputs=inputs,
            result=result,
            warnings=list(dict.fromkeys(str(w.message) for w in caught if w.category is TfmcertWarning)),
            seconds=round(time.perf_counter() - started, 2),
            threads=torch.get_num_threads(),
        )
        exit_code = TfmcertError.exit_code if result.verdict == "undecided" else 0
        return Outcome(record, hessians if setting.save_hessians else None, exit_code)

    def attempt(self, unit: Unit, request: Request) -> Outcome:
        """As `do`, with any failure turned into a record of it."""
        try:
            return self.do(unit, request)
        except Exception as error:
            return failure(unit.setting, unit.index, error)


def _measure(subject: Subject, references: list[Subject], unit: Unit, request: Request) -> tuple[Result, Array | None]:
    setting, context = unit.setting, unit.context
    if isinstance(subject, Controlled):
        return measure_controlled(subject.wiring, setting, unit.index, context, request)
    if isinstance(subject, Imported) or setting.method == "black-box":
        return measure_black_box(subject, setting, context, request), None
    reference = next((other for other in references if isinstance(other, Model)), None)
    return measure_model(subject, reference, setting, context, request)


def failure(setting: Setting, index: int, error: BaseException) -> Outcome:
    cause = str(error) if isinstance(error, TfmcertError) else summary(error)
    record = Record(model=setting.model, dataset=setting.dataset, context=index, error=cause)
    return Outcome(record, exit_code=getattr(error, "exit_code", TfmcertError.exit_code))
