"""The process that answers a comparison of quality for one side: a line of JSON out for each task that comes in."""

import json
import os
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from tfmcert.data.sources import load_raw_table
from tfmcert.errors import TfmcertError, summary
from tfmcert.measure.case import Subject
from tfmcert.measure.options import STORED
from tfmcert.measure.pipeline import Bench, Request, context_for, measure
from tfmcert.measure.setting import Setting
from tfmcert.measure.subjects import Bare
from tfmcert.quality.scoring import Scorer
from tfmcert.quality.tasks import Problems


class Answerer:
    """It keeps the last question's estimator and tables, since a question is asked of many tasks in a row."""

    def __init__(self) -> None:
        self._bench = Bench()
        self._last: tuple[Any, Scorer, Problems] | None = None

    def losses(self, question: dict[str, Any], numbers: list[int]) -> Iterator[Any]:
        if self._last is None or self._last[0] != question:
            self._last = None  # A model that is done with is never in memory beside the next.
            subject = self._bench.subject(_setting(question))
            own = [load_raw_table(data, target, subject.task) for data, target in question["tables"]]
            self._last = question, _scorer(subject), Problems(subject.task, question["seed"], own)
        _, scorer, problems = self._last
        return (asdict(scorer(problems[number], is_private=bool(problems.own))) for number in numbers)

    def shares(self, question: dict[str, Any], numbers: list[int]) -> Iterator[Any]:
        self._last, setting = None, _setting(question)
        table = self._bench.table(setting)
        for number in numbers:
            contexts = {number: context_for(table, setting, number)}
            (record,) = measure(setting, Request(for_gate=False), bench=self._bench, contexts=contexts)
            yield record.result and record.result.figures.get("x_sep_share")


def _scorer(subject: Subject) -> Scorer:
    """Of the estimator as users deploy it. An adapter that has no such form gives its one member."""
    if model := subject.model:
        return Scorer(partial(model.estimator, default=model.adapter.has_default), subject.task, model.kept)
    return Scorer(subject.untouched if isinstance(subject, Bare) else subject.estimator, subject.task)


def _setting(question: dict[str, Any]) -> Setting:
    return Setting.model_validate(question["setting"], context=STORED)


def main() -> None:
    # The estimator can neither read our questions nor print among our answers.
    questions, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    warnings.simplefilter("ignore")  # Measuring the side has shown them.
    threads = max(1, torch.get_num_threads() // 2)  # The other side has the other half of the cores.
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    answerer = Answerer()
    for question, numbers in map(json.loads, questions):
        try:
            for found in getattr(answerer, question["kind"])(question, numbers):
                print(json.dumps({"answer": found}), file=answers)
        except Exception as error:
            print(
                json.dumps({"error": str(error) if isinstance(error, TfmcertError) else summary(error)}), file=answers
            )
