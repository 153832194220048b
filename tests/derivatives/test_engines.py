from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import tfmcert
from tfmcert.derivatives.engines import compute_hessians
from tfmcert.derivatives.fused import FusedLayers
from tfmcert.derivatives.one_pass import rules
from tfmcert.derivatives.one_pass import sweep as sweeps
from tfmcert.derivatives.one_pass.sweep import Needs
from tfmcert.derivatives.one_pass.tape import Tape
from tfmcert.derivatives.products import Derivatives
from tfmcert.errors import AssumptionError, UnavailableError
from tfmcert.progress import silent
from tfmcert_controls import coupled
from tfmcert_controls.networks import AttentionRegressor

ENGINES = pytest.mark.parametrize("engine", ["one-pass", "columns"])


@pytest.mark.parametrize("method", ["one-pass", "columns", "fused"])
def test_layer_norm_has_the_right_sign(method, monkeypatch):
    """Nested forward mode gives -0.384874 here, with no error."""
    gain, y = torch.tensor([1.0, 2.0], dtype=torch.float64), torch.tensor([0.7, 0.0, -0.7], dtype=torch.float64)

    def g(y):
        return F.layer_norm(y[:2], [2], gain, eps=0.25).sum()

    if method == "fused":
        monkeypatch.setattr(FusedLayers, "smallest", 0)
        curvature = (Derivatives(g, y, fused=True).hessian_operator(torch.ones(1)) @ torch.eye(3))[0, 0]
    else:
        curvature = tfmcert.hessian(g, y, method)[0, 0, 0]
    assert float(curvature) == pytest.approx(0.774914, abs=1e-6)


@ENGINES
def test_a_linear_map_has_a_zero_hessian(y, engine):
    assert torch.equal(tfmcert.hessian(lambda y: y[:2], y.numpy(), engine), torch.zeros(2, 24, 24, dtype=y.dtype))


@ENGINES
@pytest.mark.parametrize("g", [lambda y: y.detach().sum(), lambda y: torch.ones(1, requires_grad=True) * y.detach()[0]])
def test_a_detached_map_raises(y, engine, g):
    with pytest.raises(AssumptionError, match="not connected"):
        tfmcert.hessian(g, y, engine)


@ENGINES
def test_attention_inside_torch_layers_is_intercepted(y, engine):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True).double().eval()
    rows = torch.randn(1, len(y), 8, dtype=y.dtype)

    def g(y):
        return layer(rows + y[:, None] * rows[0, 0])[0, 0, 0]

    step = 1e-5 * torch.eye(len(y), dtype=y.dtype)[3]
    ahead, behind = (Derivatives(g, point, native=True).gradients for point in (y + step, y - step))
    torch.testing.assert_close(tfmcert.hessian(g, y, engine)[:, 3], (ahead - behind) / 2e-5)


@ENGINES
def test_blocked_scores_give_the_curvature_of_frozen_ones(y, engine):
    model = AttentionRegressor(len(y))
    assert tfmcert.hessian(model, y, engine).norm() > 0.1
    assert tfmcert.hessian(model, y, engine, block_scores=True).norm() == 0


def test_attention_that_escapes_is_an_error(y):
    def below_python(y):
        x = y.view(1, 1, 6, 4)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)[0].sum()

    with pytest.raises(AssumptionError, match="escaped interception"):
        tfmcert.hessian(below_python, y)


def test_a_readout_is_not_attention(y):
    assert tfmcert.hessian(lambda y: y.softmax(0) @ torch.arange(24.0).to(y), y, block_scores=True).norm() > 0


@ENGINES
@pytest.mark.parametrize("fails", [False, True])
def test_strict_inside_and_restored_outside(y, engine, fails, request):
    def state():
        cuda = torch.backends.cuda
        switches = torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled(), cuda.flash_sdp_enabled()
        return cuda.matmul.fp32_precision, *switches, torch.get_num_threads(), torch.get_rng_state().tolist()

    def g(y):
        assert state()[:3] == ("ieee", False, False)
        return model(y) * (torch.nan if fails else 1)

    model = AttentionRegressor(len(y))
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with torch.autocast("cpu"), torch.inference_mode():
        before = state()
        assert tfmcert.certify(g, y.float(), engine=engine).verdict == ("undecided" if fails else "joint")
        assert state() == before


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, adjoint):
        return 3 * ctx.saved_tensors[0] ** 2 * adjoint


def test_what_the_tape_cannot_see_falls_back_and_says_so(y):
    def g(y):
        return Cube.apply(y).sum() + y[0] * y[1]

    with pytest.warns(tfmcert.TfmcertWarning, match="falling back.*misses a plain Hessian product"):
        result = tfmcert.certify(g, y)
    assert (result.engine, result.verdict) == ("columns", "joint")
    assert result.hessians[0].diagonal() == pytest.approx(6 * y.numpy())
    with pytest.raises(UnavailableError, match="use columns"):
        tfmcert.hessian(g, y, "one-pass")


def test_a_wrong_rule_cannot_pass_the_check(y, monkeypatch):
    monkeypatch.setattr(rules, "_add_square", lambda gram, weights, J: gram.add_square(1.001 * weights, J))
    with pytest.warns(tfmcert.TfmcertWarning, match="misses a plain Hessian product"):
        torch.testing.assert_close(tfmcert.hessian(coupled(y), y)[0], coupled(y).hessian())


@pytest.mark.parametrize(("group", "width"), [(8, 24), (2, 24), (1, 10)])
def test_a_small_budget_gives_the_same_hessian_in_smaller_sweeps(y, monkeypatch, group, width):
    model, sizes, sweep = AttentionRegressor(len(y), queries=8), [], sweeps.sweep
    whole, tape = tfmcert.hessian(model, y), Tape(model, y, block_scores=False)
    needs = Needs(tape, by_site=False)
    monkeypatch.setattr(sweeps, "sweep", lambda t, c, q, *rest: sizes.append((q, len(c))) or sweep(t, c, q, *rest))
    is_slow = pytest.warns(tfmcert.TfmcertWarning, match=r"about \d+ times slower; use --method sketch")
    with is_slow if group == 1 else nullcontext():
        (found,) = sweeps.hessian_parts(tape, needs.of(group, width), False, silent).values()
    torch.testing.assert_close(found, whole)
    assert needs.of(*max(sizes)) <= needs.of(group, width)
    assert (len(sizes) == 1) == (group == 8)
    with pytest.raises(UnavailableError, match=r"needs about .* GiB .* --method sketch"):
        sweeps.hessian_parts(tape, needs.of(1, 1), False, silent)


def test_auto_takes_columns_where_the_budget_makes_sweeps_slower_still(y):
    rows = torch.linspace(-1, 1, 256, dtype=y.dtype)

    def g(y):
        return (y[:, None] * rows).sin().mean(0).square().view(4, -1).sum(1)

    tight = Needs(Tape(g, y, block_scores=False), by_site=False).of(1, 8)
    with pytest.warns(tfmcert.TfmcertWarning, match="about 4 times slower"):
        result = compute_hessians(g, y, "auto", memory=tight)
    assert result.engine == "columns"
    torch.testing.assert_close(result.values, compute_hessians(g, y, "one-pass").values)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), MemoryError(), RuntimeError("can't allocate memory")])
def test_sweeps_shrink_when_memory_runs_out(y, monkeypatch, error):
    sweep = sweeps.sweep

    def at_most_twelve(tape, columns, *rest):
        if len(columns) > 12:
            raise error
        return sweep(tape, columns, *rest)

    monkeypatch.setattr(sweeps, "sweep", at_most_twelve)
    torch.testing.assert_close(tfmcert.hessian(coupled(y), y, "one-pass")[0], coupled(y).hessian())


@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_what_cannot_fit_is_refused_before_the_map_runs(method):
    with pytest.raises(UnavailableError, match=r"needs about .* GiB and the budget is .* fewer rows"):
        tfmcert.certify(pytest.fail, torch.linspace(-1, 1, 10**6), method)


def test_the_exact_method_is_refused_where_only_a_sketch_fits():
    y = torch.linspace(-1, 1, 200)
    model = AttentionRegressor(len(y), queries=8)
    with pytest.raises(UnavailableError, match="--method sketch"):
        tfmcert.certify(model, y, memory=4 * 2**20)
    assert tfmcert.certify(model, y, "sketch", memory=4 * 2**20, stop_above=0).verdict == "joint"
