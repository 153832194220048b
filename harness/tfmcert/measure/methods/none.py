"""For a setting that takes only measurements."""

from tfmcert.measure.declarations import TASKS, Method
from tfmcert.measure.record import Result

NONE = Method(name="none", meaning="No verdict: only the measurements.", tasks=TASKS, run=lambda case: Result())
