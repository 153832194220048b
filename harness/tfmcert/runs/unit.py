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
from tfmcert.runs.records import Inputs, Record
from tfmcert.runs.results import Request, measure
from tfmcert.runs.settings import Options, Setting
from tfmcert.runs.subjects import Imported, Subject, load_subject, packages_of, platform_of, weights_of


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

    def subject(self, setting: Setting) -> Subject:
        key = setting.model, setting.weights, setting.device
        if key not in self._loaded:
            self._loaded.clear()  # first, so that two models are never in memory together
            self._loaded[key] = load_subject(setting)
        return self._loaded[key]

    def do(self, unit: Unit, request: Request) -> Outcome:
        setting, started = unit.setting, time.perf_counter()
        subject = self.subject(setting)
        # The weights are named by their hash, not by where they lie.
        options = setting.model_dump(mode="json", include=set(Options.model_fields) - {"weights"})
        inputs = Inputs(
            weights=weights_of(subject),
            packages=packages_of(subject),
            platform=platform_of("cpu" if isinstance(subject, Imported) else subject.device),
            context_digest=unit.context.digest,
            options=options | {"measurements": sorted(setting.wanted)},
        )
        # An imported estimator can depend on any code or file, so nothing shows that it is unchanged.
        if inputs.digest == unit.stored and not isinstance(subject, Imported):
            return Outcome(None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TfmcertWarning)
            result, hessians = measure(subject, setting, unit.context, request)
        record = Record(
            model=setting.model,
            dataset=setting.label,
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


def failure(setting: Setting, index: int, error: BaseException) -> Outcome:
    cause = str(error) if isinstance(error, TfmcertError) else summary(error)
    record = Record(model=setting.model, dataset=setting.label, context=index, error=cause)
    return Outcome(record, exit_code=getattr(error, "exit_code", TfmcertError.exit_code))
