"""A verdict needs evidence that noise cannot give, and what a Hessian cannot show is said."""

import itertools
import weakref

import pytest
import torch
from torch import nn

import tfmcert
from tfmcert.certification import floor
from tfmcert.certification.fingerprint import fingerprint
from tfmcert.certification.validation import validate
from tfmcert.derivatives.fused import FusedLayers
from tfmcert_controls import affine, behind_min_max, coupled, faint, separable, standardized
from tfmcert_controls.networks import AttentionRegressor
from tfmcert_suites.studies import derivative_nulls

ROUTES = pytest.mark.parametrize(
    "route", [dict(method="exact"), dict(method="sketch", products=8), dict(method="sketch", stop_above=0)]
)


def restandardized(raw):
    return (raw - raw.mean()) / raw.std(correction=0)


def relu_network(rows, width=64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(rows, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))


@ROUTES
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e3), (torch.float64, 1e9)])
def test_an_inner_offset_raises_the_floor_and_hides_no_real_interaction(y, route, dtype, offset):
    results = [
        tfmcert.certify(lambda v, g=g: g(restandardized(v + offset)), y.to(dtype), **route)
        for g in (affine(y), separable(y), coupled(y))
    ]
    assert [result.verdict for result in results] == ["none-found", "nonlinear", "joint"]
    assert [result.x_sep_lower > result.floor for result in results] == [False, False, True]


@pytest.mark.parametrize(
    ("seed", "cause"),
    [
        (2770, "raw units"),
        (3129, "small detach"),
        (12709, "small detach"),
        (13464, "offset twin"),
        (13012, "variance by squares"),
    ],
)
def test_errors_that_pass_one_test_of_evidence_fail_another(seed, cause):
    found = derivative_nulls.trial(seed)
    assert (found.hazard, found.is_false) == (cause, False)


def test_curvature_that_outlasts_the_replay_and_leaves_the_gradient_still_is_undecided():
    assert derivative_nulls.trial(24971).verdict == "undecided"


@pytest.mark.parametrize("seed", [307, 151, 1438], ids=["many labels", "the near step holds", "the gradient jumps"])
def test_an_offset_that_swallows_the_replay_gives_no_false_verdict(seed):
    assert not derivative_nulls.swallowed(seed).is_false


def test_a_faint_interaction_among_many_labels_needs_no_replay(monkeypatch):
    y = standardized(torch.randn(256, generator=torch.Generator().manual_seed(0)))
    monkeypatch.setattr(floor.Floors, "_replay", lambda *_: pytest.fail("it was replayed"))
    result = tfmcert.certify(faint(y, 2e-3), y.float(), "sketch", stop_above=0, scaling="standard")
    assert (result.verdict, result.products) == ("joint", 2)


def test_labels_that_miss_the_sphere_by_a_coarser_rounding_are_not_joint(y):
    control = separable(y).extended(10.0)
    assert tfmcert.certify(control, y.round(decimals=5)).verdict == "nonlinear"


@pytest.mark.parametrize(
    ("term", "claim"), [(lambda v: v[:9].sum().sin(), "labels interact"), (lambda v: v.sin().sum(), "weights change")]
)
def test_curvature_that_only_autograd_has_is_undecided(y, term, claim):
    result = tfmcert.certify(lambda v: affine(y)(v) + 1e-7 * (term(v) - term(v).detach()), y)
    assert result.verdict == "undecided"
    assert f"{claim}, and the map's own predictions deny it" in result.reason


@pytest.mark.filterwarnings("ignore:the interaction is all")
def test_a_lone_pair_is_found_among_labels_that_are_nearly_all_tied():
    y = standardized((torch.arange(40) % 10 == 9).double())
    assert tfmcert.certify(lambda v: v[0] * v[1], y).verdict == "joint"


@ROUTES
def test_curvature_between_many_kinks_is_joint(y, route):
    network = relu_network(len(y), width=512)
    assert tfmcert.certify(lambda v: (10 * network(v)).softmax(0)[0], y.float(), **route).verdict == "joint"


@ROUTES
@pytest.mark.parametrize("inner", [torch.clone, torch.tanh])
def test_a_piecewise_linear_map_is_sent_to_the_black_box(y, route, inner):
    network = relu_network(len(y)).double()
    result = tfmcert.certify(lambda v: network(inner(v)), y, **route)
    assert result.verdict == "undecided"
    assert "piecewise-linear map; use the black-box method" in result.reason


def test_kinks_of_single_labels_get_a_hint_and_fixed_weights_none(y):
    kinked, fixed = (tfmcert.certify(lambda v, f=f: affine(y)(f(v)), y) for f in (torch.relu, torch.clone))
    assert kinked.verdict == fixed.verdict == "none-found"
    assert "piecewise-linear" in kinked.reason
    assert fixed.reason == "neither A_T nor X_sep clears its noise floor"


@pytest.mark.filterwarnings("ignore:falling back")
@pytest.mark.parametrize("size", [1, 1e-7])
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_a_half_precision_cast_is_named(y, half, size):
    result = tfmcert.certify(lambda v: separable(y)((size * v).to(getattr(torch, half)).float() / size), y.float())
    assert result.verdict != "joint"
    assert f"casts to {half}" in result.reason


@pytest.mark.parametrize("factor", [1.001, 2.0])
def test_a_wrong_fast_product_falls_back(y, monkeypatch, factor):
    model, attend = AttentionRegressor(len(y)), FusedLayers.attend
    right = tfmcert.certify(model, y, "sketch", products=8)
    monkeypatch.setattr(FusedLayers, "attend", lambda self, *args: attend(self, *args[:-1], factor * args[-1]))
    with pytest.warns(tfmcert.TfmcertWarning, match="falling back to the plain"):
        found = tfmcert.certify(model, y, "sketch", products=8)
    assert (found.verdict, found.floor) == ("joint", pytest.approx(right.floor, abs=1e-12))
    assert found.x_sep == pytest.approx(right.x_sep, rel=1e-9)


@pytest.mark.filterwarnings("ignore:falling back")
@pytest.mark.parametrize(
    ("g", "cause"),
    [
        (lambda v: v.detach().softmax(0) @ v.tanh(), "gradient disagrees"),
        (lambda v: v[:12].maximum(v[12:]).sum(), "labels interact"),
    ],
)
def test_hessian_warns_where_certify_is_undecided(y, g, cause):
    assert cause in tfmcert.certify(g, y).reason
    with pytest.warns(tfmcert.TfmcertWarning, match=cause):
        assert tfmcert.hessian(g, y).shape == (1, len(y), len(y))


def test_hessian_is_silent_on_a_sound_map_even_with_its_scores_blocked(y):
    torch.testing.assert_close(tfmcert.hessian(coupled(y), y)[0], coupled(y).hessian())
    assert not tfmcert.hessian(AttentionRegressor(len(y)), y, block_scores=True).abs().max() > 1e-12


@ROUTES
def test_min_max_scaling_is_noticed_and_can_be_declared(y, route):
    g = behind_min_max(separable(y))
    with pytest.warns(tfmcert.TfmcertWarning, match="scaling='min-max'"):
        assert tfmcert.certify(g, y, **route).verdict == "joint"
    declared = tfmcert.certify(g, (y - y.min()) / (y.max() - y.min()), scaling="min-max", **route)
    assert (declared.verdict, declared.x_sep_share) == ("nonlinear", 0)
    assert set(range(len(y))) - set(declared.rows) == {int(y.argmin()), int(y.argmax())}


def test_a_map_can_declare_its_scaling_for_every_check(y):
    y = standardized(y.clamp(-1, 1))  # tied extremes are kinks, unless they are pinned
    g = behind_min_max(coupled(y))
    g.scaling = "min-max"
    result, inner = tfmcert.certify(g, y), (y > y.min()) & (y < y.max())
    expected = tfmcert.certificates(torch.autograd.functional.hessian(g, y)[inner][:, inner], y[inner])
    assert result.x_sep_share == pytest.approx(expected.x_sep_share)
    assert result.fingerprint.curvature[0] == pytest.approx(fingerprint(g, y).curvature[0], rel=1e-5)
    assert validate(g, y).passed


def test_a_faint_interaction_is_found_beside_a_pinned_extreme(y):
    y[y.argsort()[1]] = y.min() + 0.002
    assert tfmcert.certify(behind_min_max(faint(y, 1e-3)), y.float(), scaling="min-max").verdict == "joint"


def test_one_pair_with_an_extreme_label_is_no_sign_of_a_scaling(y):
    assert tfmcert.certify(lambda v: v[y.argmax()] * v[y.abs().argmin()], y).reason.endswith("on the query")


def test_min_max_needs_labels_between_the_extremes():
    result = tfmcert.certify(torch.prod, torch.tensor([0.0, 0, 1, 1, 0.5]), scaling="min-max")
    assert result.verdict == "undecided"
    assert "no room to move" in result.reason


@pytest.mark.parametrize(
    "options", [dict(products=12), dict(method="sketch", engine="columns"), dict(sources=True, engine="columns")]
)
def test_an_ignored_option_gets_a_warning(y, options):
    with pytest.warns(tfmcert.TfmcertWarning, match="ignores `(products|engine|sources)`"):
        assert tfmcert.certify(coupled(y), y, **options).verdict == "joint"


@pytest.mark.parametrize("rows", [3, 4, 24])
@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_a_certification_carries_the_fingerprint(y, method, rows):
    y = standardized(y[:rows])
    control = coupled(y).extended(1.0)
    for name, table in vars(fingerprint(control, y)).items():
        assert getattr(tfmcert.certify(control, y, method).fingerprint, name)[0] == pytest.approx(table[0], rel=1e-5)


def test_a_coin_toss_that_passes_the_first_repeat_is_still_named(y):
    calls = itertools.count()
    result = tfmcert.certify(lambda v: v[int(next(calls) % 5 == 4)], y)
    assert "not deterministic" in result.reason


def test_other_kernels_without_a_graph_are_no_randomness_and_a_number_is_no_scaling(y):
    def g(v):
        return coupled(y)(v) + 1e-13 * v.requires_grad

    g.scaling = torch.ones(2)
    assert tfmcert.certify(g, y).verdict == "joint"


def test_a_verdict_takes_few_passes_and_holds_one_graph_at_a_time():
    y = standardized(torch.randn(64, generator=torch.Generator().manual_seed(0)))
    model, alive, counts = AttentionRegressor(len(y), queries=4), [], []

    class Marker(torch.autograd.Function):
        @staticmethod
        def forward(ctx, labels):
            ctx.token = token = torch.zeros(1)
            alive.append(weakref.ref(token))
            return labels.clone()

        @staticmethod
        def backward(ctx, adjoint):
            return adjoint

    def g(labels):
        counts.append(sum(token() is not None for token in alive))
        return model(Marker.apply(labels))

    result = tfmcert.certify(g, y, "sketch", stop_above=0, scaling="standard")
    assert (result.verdict, result.products, len(counts)) == ("joint", 2, 16)
    assert max(counts) == 0
