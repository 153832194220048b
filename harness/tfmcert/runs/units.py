"""One unit of work: one context of one setting. It runs the same in this process and on a cluster's worker."""

from contextlib import chdir
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from tfmcert.data.contexts import Context
from tfmcert.errors import TfmcertError, summary
from tfmcert.measure.pipeline import Bench, Request, measure
from tfmcert.measure.record import Record
from tfmcert.measure.setting import Setting


@dataclass(frozen=True)
class Unit:
    setting: Setting
    index: int
    context: Context
    stored: str | None = None
    """The input digest of a finished record, which need not be made again if it still holds."""


@dataclass(frozen=True)
class Attempt:
    record: Record | None
    """None if the stored record still holds."""
    exit_code: int = 0


def attempt(unit: Unit, bench: Bench, request: Request) -> Attempt:
    """Any failure becomes a record of it, a model's own call of `sys.exit` included."""
    try:
        with chdir(Path.cwd()):  # The next unit starts where this one did.
            if unit.stored and bench.inputs(unit.setting, unit.context).digest == unit.stored:
                return Attempt(None)
            (record,) = measure(unit.setting, request, bench=bench, contexts={unit.index: unit.context})
    except (Exception, SystemExit) as error:
        return failure(unit.setting, unit.index, error)
    return Attempt(record, TfmcertError.exit_code if record.result and record.result.verdict == "undecided" else 0)


def failure(setting: Setting, index: int, error: BaseException) -> Attempt:
    cause = str(error) if isinstance(error, TfmcertError) else summary(error)
    made = datetime.now(UTC).isoformat(timespec="seconds")
    record = Record(model=setting.model, dataset=setting.dataset, context=index, made=made, error=cause)
    return Attempt(record, error.exit_code if isinstance(error, TfmcertError) else TfmcertError.exit_code)
