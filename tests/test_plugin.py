import sys

import pytest

MAPS = """
import numpy as np, pytest, torch
from sklearn.linear_model import HuberRegressor, Ridge
from tfmcert import label_map
from tfmcert_controls import coupled, separable, standardized

y = standardized(torch.arange(16.0) ** 2)
X = np.random.default_rng(0).normal(size=(18, 2))
task = X[2:], y.numpy(), X[:2]
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """pytester forgets the modules that a run imported, and torch cannot be imported twice."""
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", lambda _: None)

    def run(body, *flags):
        pytester.makepyfile(test_mine=MAPS + body)
        monkeypatch.delitem(sys.modules, "test_mine", raising=False)
        return pytester.runpytest("-p", "no:cacheprovider", "-p", "no:benchmark", "--assert=plain", *flags)

    return run


def test_assert_joint(run):
    result = run("""
def test_map(tfmcert): tfmcert.assert_joint(coupled(y), y, min_x_sep_share=0.01)
def test_model(tfmcert): tfmcert.assert_joint(label_map("tabdpt-v1.2", *task, weights="miniature"), method="sketch")
def test_estimator(tfmcert): tfmcert.assert_joint(HuberRegressor(), *task)
def test_separable(tfmcert): tfmcert.assert_joint(separable(y), y)
def test_small(tfmcert): tfmcert.assert_joint(coupled(y), y, min_x_sep_share=0.99)
def test_detached(tfmcert): tfmcert.assert_joint(lambda v: v[0] * v[1].detach(), y)
def test_typo(tfmcert): tfmcert.assert_joint(coupled(y), y, min_xsep_share=0.01)
""")
    result.assert_outcomes(passed=3, failed=4)
    result.stdout.fnmatch_lines(
        [
            "E * the verdict is nonlinear * it must be joint",
            "E * X_sep share is 0.*; it must be at least 0.99",
            "E * is undecided: the gradient disagrees*",
            "E * the nearest valid one is 'min_x_sep_share'",
        ]
    )


def test_the_baseline_cycle(run, pytester):
    body = """
@pytest.mark.parametrize("case", ["a/b", "a:b"])
def test_map(tfmcert, case): tfmcert.assert_matches_baseline(lambda v: {scale} * coupled(y, ord(case[1]))(v), y)
def test_estimator(tfmcert): tfmcert.assert_matches_baseline(Ridge({scale} ** 100), *task)
"""
    missing = run(body.format(scale=1.0))
    missing.assert_outcomes(failed=3)
    missing.stdout.fnmatch_lines(["E * there is no baseline at * --tfmcert-update"])
    assert not (pytester.path / "baselines").exists()

    run(body.format(scale=1.0), "--tfmcert-update").assert_outcomes(passed=3)
    assert len(list(pytester.path.glob("baselines/test_mine/*.json"))) == 3
    run(body.format(scale=1.0)).assert_outcomes(passed=3)
    moved = run(body.format(scale=1.01) + "\n")
    moved.assert_outcomes(failed=3)
    moved.stdout.fnmatch_lines(["E * the drift in curvature is 0.0099 (relative); it must be at most 0.002"])


def test_start_up_imports_no_torch(pytester):
    pytester.makepyfile("""
        import sys
        def test_light():
            assert "tfmcert.pytest_plugin" in sys.modules
            assert not {"torch", "pandas", "sklearn"} & sys.modules.keys()
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_the_pretrained_suite_skips_with_the_reason_or_fails_when_required(pytester):
    command = "--pyargs", "tfmcert_suites.models", "--tfmcert-suite=pretrained", "-k", "tabicl and synthetic", "-rsf"
    skipped = pytester.runpytest_subprocess(*command)
    skipped.assert_outcomes(skipped=1, deselected=19)
    skipped.stdout.fnmatch_lines(["SKIPPED*could not download*tabicl*"])
    pytester.runpytest_subprocess(*command, "--tfmcert-require").assert_outcomes(failed=1, deselected=19)
