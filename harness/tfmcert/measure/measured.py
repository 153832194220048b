"""A setting with its records: what the store gives back, the gate judges and a report shows."""

from dataclasses import dataclass

from tfmcert.measure.record import Record
from tfmcert.measure.setting import Setting

Baselines = dict[tuple[str, str], list[Record | None]]
"""Records in order of context, by model and table."""


@dataclass(frozen=True)
class SettingRun:
    setting: Setting
    records: list[Record | None]
    """By context; None where the run has not finished one."""
    fault: str | None = None
    """Why the run as a whole vouches for nothing, if it does not."""
