import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tfmcert
from tfmcert.certification.fingerprint import fingerprint
from tfmcert.certification.pictures import pictures
from tfmcert.certification.validation import STEPS, _plateau, validate
from tfmcert.derivatives.attention import EagerAttention
from tfmcert_controls import affine, coupled, separable, standardized
from tfmcert_controls.networks import AttentionRegressor

METHODS = pytest.mark.parametrize("method", ["exact", "sketch"])
WIDTHS = pytest.mark.parametrize("dtype", [torch.float64, torch.float32])


class FirstDerivativeOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.slope = 2 * y[:5].sum() * (torch.arange(len(y)) < 5)
        return y[:5].sum() ** 2

    @staticmethod
    def backward(ctx, adjoint):
        return ctx.slope * adjoint


UNTRUSTWORTHY = {
    "detached output": (lambda y: (y[0] * y[1]).detach(), "not connected"),
    "detached weights": (lambda y: y.detach().softmax(0) @ y, "gradient disagrees"),
    "one small term detached": (
        lambda y: y[:12].sum() + 0.3 * (y[0] * y[1] + y[2] ** 2).detach(),
        "gradient disagrees",
    ),
    "one small query detached": (lambda y: torch.stack([1e4 * y[0], y[1] * y[2].detach()]), "gradient disagrees"),
    "detached beside an offset": (lambda y: 1e4 + y[:4].sum() + (y[0] * y[1]).detach() / 2, "gradient disagrees"),
    "drowned by an offset": (lambda y: 1e15 + y[:4].sum() + (y[0] * y[1]).detach(), "too large beside"),
    "a zero gradient": (lambda y: 0 * y.sum() + (y[0] * y[1]).detach(), "gradient disagrees"),
    "no second derivative": (FirstDerivativeOnly.apply, "Hessian disagrees"),
    "dropout": (lambda y: F.dropout(y, 0.3).sum(), "not deterministic"),
    "jitter": (lambda y: y[0] + 1e-3 * torch.randn(()), "not deterministic"),
    "NaN": (lambda y: y.sum() * torch.nan, "not finite"),
    "NaN curvature": (lambda y: y[0] + (y[1] - y[1].detach()).abs() ** 1.5, "not finite|disagrees"),
}


@METHODS
@WIDTHS
@pytest.mark.parametrize("name", UNTRUSTWORTHY)
def test_an_untrustworthy_map_is_undecided(y, name, dtype, method):
    g, cause = UNTRUSTWORTHY[name]
    torch.manual_seed(0)
    result = tfmcert.certify(g, y.to(dtype), method)
    assert result.verdict == "undecided"
    assert any(part in result.reason for part in cause.split("|")), result.reason
    assert math.isnan(result.x_sep_share)


def restandardized(y):
    return (y - y.mean()) / y.std(correction=0)


def cancelling(y):
    total = y[:12].sum()
    return y[0] + 100 * (torch.sin(total) ** 2 + torch.cos(total) ** 2)


@METHODS
@WIDTHS
@pytest.mark.filterwarnings("ignore:falling back")
@pytest.mark.parametrize(
    ("make", "verdict"),
    [
        (lambda y: lambda v: affine(y)(restandardized(v)), "none-found"),
        (lambda y: lambda v: separable(y)(restandardized(v)), "nonlinear"),
        (lambda y: lambda v: separable(y).extended(1.0)(v.float()).to(v), "nonlinear"),
        (lambda y: lambda v: affine(y)(v) + 1e4, "none-found"),
        (lambda y: lambda v: affine(y)(v) + 1e6 * (v @ v - len(v)), "none-found"),
        (lambda y: lambda v: F.huber_loss(v, 0 * v.detach()), "nonlinear"),
        (lambda y: AttentionRegressor(len(y), labels_in_keys=False), "none-found"),
        (lambda y: lambda v: separable(y)(v) + 1e-2 * v[0] * v[1], "joint"),
    ],
)
def test_the_floor_follows_the_arithmetic(y, make, verdict, dtype, method):
    result = tfmcert.certify(make(y), y.to(dtype), method)
    assert result.verdict == verdict, result


@METHODS
@pytest.mark.filterwarnings("ignore:falling back")
@pytest.mark.parametrize("inside", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [affine, separable])
def test_hidden_half_precision_is_never_joint(y, make, inside, method):
    for seed in range(5):
        control = make(y, seed).extended(1.0, seed)
        assert tfmcert.certify(lambda v, c=control: c(v.to(inside)).double(), y, method).verdict != "joint"


@METHODS
@WIDTHS
@pytest.mark.filterwarnings("ignore:falling back")
def test_curvature_that_is_all_cancellation_error_proves_nothing(y, dtype, method):
    assert tfmcert.certify(cancelling, y.to(dtype), method).verdict in ("none-found", "undecided")


def test_array_labels_take_a_modules_dtype(y):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(len(y), 8), torch.nn.GELU(), torch.nn.Linear(8, 1))
    assert tfmcert.certify(network, y.numpy()).verdict == "joint"
    with pytest.raises(tfmcert.InputError, match="map's own dtype"):
        tfmcert.certify(network, y)


def test_float64_resolves_what_float32_cannot(y):
    def g(v):
        return separable(y)(v) + 1e-9 * v[0] * v[1]

    assert [tfmcert.certify(g, labels).verdict for labels in (y, y.float())] == ["joint", "nonlinear"]


def test_figures_are_means_over_queries_and_one_joint_query_decides(y):
    controls = coupled(y), separable(y)
    result = tfmcert.certify(lambda v: torch.stack([control(v) for control in controls]), y)
    expected = tfmcert.certificates(
        *(torch.stack([c.hessian() for c in controls]), y), [c.gradient().tolist() for c in controls]
    )
    for name, values in vars(expected).items():
        assert getattr(result, name) == pytest.approx(values.mean()), name
    assert (result.verdict, result.engine) == ("joint", "one-pass")
    assert "1 of 2 queries" in result.reason


def test_a_sketch_stops_when_its_bound_is_enough():
    y = standardized(torch.randn(128, generator=torch.Generator().manual_seed(0)))
    model = AttentionRegressor(len(y), queries=3)
    exact, full = tfmcert.certify(model, y), tfmcert.certify(model, y, "sketch")
    assert 3 * 16 <= full.products < 3 * 32
    assert 0.8 * exact.x_sep < full.x_sep_lower <= exact.x_sep
    assert full.x_sep_share_interval[0] < full.x_sep_share < full.x_sep_share_interval[1]

    quick = tfmcert.certify(model, y, "sketch", stop_above=0)
    assert (quick.verdict, quick.products) == ("joint", 4)
    assert math.isnan(quick.x_sep_share)
    level = 0.7 * min(query.x_sep for query in exact.queries)
    bounded = tfmcert.certify(model, y, "sketch", stop_above=level)
    assert 12 <= bounded.products < 3 * 32
    assert all(query.x_sep_lower > level for query in bounded.queries)


def test_attention_drop(y):
    through = tfmcert.certify(AttentionRegressor(len(y)), y, attention=True).attention
    assert vars(through) == pytest.approx(dict(a_t_drop=1, x_sep_drop=1, through_scores=1, past_scores=0, cosine=0))
    frozen = AttentionRegressor(len(y), labels_in_keys=False)
    past = tfmcert.certify(lambda v: frozen(v) ** 2, y, attention=True).attention
    expected = dict(a_t_drop=0, x_sep_drop=0, through_scores=0, past_scores=1, cosine=0)
    assert vars(past) == pytest.approx(expected, abs=1e-9)


class Planted(torch.nn.Module):
    def forward(self, x):
        return x + x[0] * x[1]


def test_a_planted_interaction_is_found_in_its_layer(y):
    network = torch.nn.ModuleDict({"blocks": torch.nn.Sequential(torch.nn.Tanh(), torch.nn.GELU(), Planted())})
    shares = {
        (s.layer, s.kind): s.share for s in tfmcert.certify(lambda v: network.blocks(v)[5], y, sources=True).sources
    }
    assert shares == pytest.approx({("0", "activation"): 0, ("1", "activation"): 0, ("2", "product"): 1}, abs=1e-9)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (dict(method="exakt"), "did you mean 'exact'"),
        (dict(engine="fast"), "unknown engine"),
        (dict(scaling="minmax"), "did you mean 'min-max'"),
        (dict(method="sketch", attention=True), "need the exact method"),
        (dict(stop_above=0), "only a sketch"),
        (dict(y=torch.arange(9.0)), "not standardized"),
        (dict(y=torch.zeros(9)), "no label variance"),
        (dict(g=lambda y: y.view(4, 6)), "must return shape"),
        (dict(g=lambda y: 1.0), "must return a torch tensor"),
    ],
)
def test_bad_input(y, arguments, cause):
    with pytest.raises(tfmcert.InputError, match=cause):
        tfmcert.certify(**{"g": coupled(y), "y": y, **arguments})


def test_validation_passes_and_can_fail(y, monkeypatch):
    model = AttentionRegressor(len(y))
    good = validate(model, y.float())
    assert good.passed
    assert good.max_error < 0.01
    assert validate(model, y).max_error < 1e-6
    attend = EagerAttention.attend
    monkeypatch.setattr(EagerAttention, "attend", lambda self, *args: attend(self, *args[:-1], 1.1 * args[-1]))
    assert not validate(model, y.float()).passed


@pytest.mark.parametrize("rounding", [0, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4])
def test_validation_takes_the_step_with_the_least_error(rounding):
    def error(step):
        return np.hypot(step**2, rounding / step)

    def disagreement(coarse, fine):
        return np.linalg.norm([coarse**2 - fine**2, rounding / coarse, rounding / fine])

    assert _plateau(disagreement) == min(STEPS, key=error)


def test_a_fingerprint_ignores_the_extension_and_the_route(y):
    control = coupled(y)
    plain, extended = (
        fingerprint(control, y),
        fingerprint(control.extended(5.0), y),
    )
    for name, rows in vars(plain).items():
        np.testing.assert_allclose(getattr(extended, name), rows, rtol=1e-5)
        assert not np.allclose(getattr(fingerprint(coupled(y, seed=1), y), name), rows, rtol=0.1)


def test_a_sketch_spends_more_where_the_share_is_less_certain():
    y = standardized(torch.randn(64, generator=torch.Generator().manual_seed(0)))
    one, many = (lambda v, count=count: torch.stack([coupled(y, s)(v) for s in range(count)]) for count in (1, 4))
    assert tfmcert.certify(separable(y), y, "sketch").products == 16
    assert tfmcert.certify(separable(y), y, "sketch", stop_above=math.inf).products == 32
    assert tfmcert.certify(separable(y), y, "sketch", products=20).products == 20
    loose, pooled = (tfmcert.certify(g, y, "sketch", products=48) for g in (one, many))
    assert loose.products == 48
    assert 4 * 24 <= pooled.products < 4 * 48
    assert pooled.x_sep_share_freedom > max(query.x_sep_share_freedom for query in pooled.queries)


def test_pictures_put_rows_that_interact_alike_side_by_side():
    generator = np.random.default_rng(0)
    sides = generator.permutation(np.repeat([-1.0, 1.0], 12))
    residual = pictures(np.outer(sides, sides), generator.normal(size=24))[-1]
    assert np.count_nonzero(np.diff(np.sign(np.delete(residual.cells[0], 0)))) == 1
