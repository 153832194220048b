from math import exp, inf, isnan, nan

import pytest
from scipy import stats

from tfmcert.certification.figures import Figures, average, from_norms, noise_floor
from tfmcert.verdict import combine, judge, pooled, share_interval


@pytest.mark.parametrize(
    ("joint", "nonlinear", "floor", "verdict"),
    [
        (1.01, 3, 1, "joint"),
        (1.01, 0, 1, "joint"),
        (1, 1.01, 1, "nonlinear"),
        (1, 1, 1, "none-found"),
        (0, 0, 0, "none-found"),
        (1e-300, 1e-300, 0, "joint"),
    ],
)
def test_a_statistic_must_exceed_its_floor(joint, nonlinear, floor, verdict):
    assert judge(joint, nonlinear, floor) == verdict


@pytest.mark.parametrize("bad", [nan, inf, -1e-9])
@pytest.mark.parametrize("position", range(3))
def test_a_figure_that_is_no_norm_is_undecided(bad, position):
    figures = [3.0, 4.0, 1.0]
    figures[position] = bad
    assert judge(*figures) == "undecided"


@pytest.mark.parametrize(
    ("verdicts", "combined"),
    [
        (["none-found", "none-found"], "none-found"),
        (["none-found", "nonlinear"], "nonlinear"),
        (["nonlinear", "joint", "none-found"], "joint"),
        (["joint", "undecided"], "undecided"),
        ([], "undecided"),
    ],
)
def test_the_strongest_verdict_stands_unless_one_is_in_doubt(verdicts, combined):
    assert combine(iter(verdicts)) == combined


def test_pooled_freedom_is_welchs():
    first, second = [1.0, 2.0, 4.0], [0.0, 3.0, 5.0, 9.0, 20.0]
    error, freedom = pooled([stats.sem(first), stats.sem(second)], [2, 4])
    assert freedom == pytest.approx(stats.ttest_ind(first, second, equal_var=False).df)
    assert pooled([error, 0.0], [freedom, 0.0]) == pytest.approx((error / 2, freedom))
    assert pooled([0.0], [0.0]) == (0, 0)


def test_a_share_interval_is_students_and_stays_a_share():
    assert share_interval(0.5, 1e-4, 3) == pytest.approx(stats.t.interval(0.95, 3, 0.5, 1e-4), abs=1e-6)
    assert share_interval(0.5, 1e-4) == pytest.approx(stats.t.interval(0.95, 15, 0.5, 1e-4), abs=1e-6)
    assert share_interval(0.01, 0.001)[1] == pytest.approx(0.01 * exp(stats.t.ppf(0.975, 15) / 10), rel=2e-3)
    assert share_interval(0.5, 1.0) == (0, 1)
    assert all(map(isnan, share_interval(nan, 0.1)))


def test_the_floor_is_the_documented_formula():
    roundoff, noise, hessian, gradient, spread = 2.0**-45, 1e-12, 3.0, 10.0, 2.0
    documented = 16 * (noise + roundoff * (hessian + gradient / spread)) + 512 * 2.0**-52 * hessian
    assert noise_floor(roundoff, noise, hessian, gradient, spread) == pytest.approx(documented, rel=1e-9, abs=0)


def test_figures_from_norms():
    found = from_norms(10, 5, 3, slope=2, floor=1)
    assert (found.a_t_share, found.x_sep_share) == pytest.approx((0.25, 0.36))
    assert (found.a_t_over_gradient, found.x_sep_over_gradient, found.x_sep_lower) == (2.5, 1.5, 3)
    assert found.a_t_share_interval == (found.a_t_share,) * 2
    assert found.x_sep_share_interval == (found.x_sep_share,) * 2


def test_errors_average_in_quadrature():
    mean = average([Figures(a_t=a_t, a_t_share_error=a_t + 2, a_t_share_freedom=7) for a_t in (1, 2)])
    assert (mean["a_t"], mean["a_t_share_error"]) == (1.5, 2.5)
    assert 7 < mean["a_t_share_freedom"] < 14
