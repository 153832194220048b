"""The interval and the rule for stopping, on simulated losses."""

import math
from statistics import fmean, median

import numpy as np
import pytest

from tfmcert.errors import UnavailableError
from tfmcert.quality.result import MARGIN
from tfmcert.quality.sequential import LEVEL, STAKES, WEIGHTS, Evidence
from tfmcert.quality.trial import Answer, Group, Terms, judge_quality
from tfmcert_suites.studies.quality import NOISES, rates, simulated

HEAVY = ["Student's t with 3 degrees, 12%", "lognormal, 12%", "1 task in 35 doubled"]


def test_the_interval_ends_where_the_literal_martingale_reaches_its_limit():
    ratios = 0.2 * np.random.default_rng(0).standard_t(2, 90)
    evidence = Evidence(MARGIN)
    for number, ratio in enumerate(ratios):
        evidence.add("abc"[number % 3], ratio)
    guesses = np.array([median([0, *ratios[number % 3 : number : 3]]) for number in range(len(ratios))])
    assert np.abs(ratios - guesses).max() > 1, "some stake should be ruined"

    def wealth(mean, sign):
        products = [np.maximum(1 + sign * stake * (ratios - guesses), 0).prod() for stake in STAKES]
        return WEIGHTS @ (products * np.exp(-sign * STAKES * np.sum(mean - guesses)))

    found = evidence.estimate()
    assert found.low < found.mean == pytest.approx(ratios.mean())
    assert [wealth(found.low, 1), wealth(found.high, -1)] == pytest.approx([2 / LEVEL] * 2, rel=1e-6)


@pytest.mark.parametrize(
    ("change", "runs", "verdicts", "least"),
    [
        (0, 40, ["no-worse", "undecided"], 0.95),
        (0, 15, ["no-worse"], 0.8),
        (MARGIN, 20, ["worse", "undecided"], 0.95),
        (2 * MARGIN, 20, ["worse"], 0.9),
        (-2 * MARGIN, 10, ["better"], 0.9),
    ],
)
def test_error_rates_under_heavy_tails(change, runs, verdicts, least):
    found = [rates(NOISES[name], change, runs).verdicts for name in HEAVY]
    assert fmean(sum(shares[verdict] for verdict in verdicts) for shares in found) >= least


@pytest.mark.parametrize(("change", "verdict"), [(0.01, "no-worse"), (-0.01, "better")])
def test_a_slight_change_is_not_stopped_at_the_first_verdict_that_fits(change, verdict):
    assert simulated(lambda draw, n: 0.01 * draw.normal(size=n), change, 0).verdict == verdict


def steady(ratio, until=math.inf, **fields):
    def ask(numbers):
        if numbers[-1] >= until:
            raise UnavailableError("it ran out of memory")
        return [[Answer({"loss": loss})] * len(numbers) for loss in (1, ratio)]

    return Group("regression", ["table"], ask, **fields)


def test_a_gain_in_one_group_hides_no_loss_in_another():
    found = judge_quality([steady(0.5), steady(1.1, is_own=True)], Terms())
    assert (found.verdict, found.change) == ("worse", pytest.approx(0.1))


def test_groups_after_a_worse_one_are_only_glanced_at():
    found = judge_quality([steady(2), steady(1.02, is_own=True)], Terms())
    assert [(score.verdict, score.tasks) for score in found.scores] == [("worse", 12), ("undecided", 60)]


def test_a_gain_is_undecided_if_a_side_could_not_go_on():
    found = judge_quality([steady(0.5, until=100)], Terms())
    assert found.verdict == "undecided"
    assert "memory" in found.reason


def test_the_budget_is_kept_and_the_progress_only_grows():
    fractions = []
    found = judge_quality([steady(1.001)], Terms(budget=100), fractions.append)
    assert (found.verdict, found.tasks) == ("undecided", 96)
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < fractions[-1] == 1
