"""Each one-pass rule against `columns`, in float64, between layers that make its tangents dense."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tfmcert
from tfmcert.derivatives import fused, onednn
from tfmcert.derivatives.attention import EagerAttention
from tfmcert.derivatives.bounded import planning
from tfmcert.derivatives.bounded.passes import Recomputation
from tfmcert.derivatives.bounded.recording import record_program
from tfmcert.derivatives.engines import compute_hessians
from tfmcert.derivatives.one_pass import attention, rules, workspace
from tfmcert.derivatives.one_pass.tape import Tape
from tfmcert.derivatives.products import Derivatives

SHAPE = (2, 3, 12, 16)


def fixed(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


def hessian(g, y, engine, block_scores=False):
    return compute_hessians(g, y, engine, block_scores=block_scores).values


def around(operation):
    def g(y):
        out = operation(torch.tanh(fixed(2 * 3 * 12 * 16, len(y)) @ y / 4).view(SHAPE)).flatten()
        return torch.sin(fixed(3, len(out)) @ out / len(out) ** 0.5)

    return g


def written_through_views(x):
    canvas = fixed(*SHAPE)
    canvas[:, 1] = x[:, 0] * canvas[:, 2].clone()
    canvas[1] += x[0]
    canvas[0, 0, 0].zero_()
    canvas.transpose(0, 1)[1, :, :5].sigmoid_()
    return canvas * x


def constant_changed_afterwards(x):
    factor = fixed(*SHAPE)
    shifted = x + factor
    squashed = shifted.tanh()
    shifted.mul_(2)
    factor.zero_()
    return squashed + shifted


def assigned(x):
    out = torch.zeros_like(x)
    out[torch.tensor([False, True])] = x[:1] ** 2
    return out


sdpa = F.scaled_dot_product_attention
MASK = (fixed(12, 12) > -0.5).index_fill(0, torch.tensor(3), False)
ATTENTION = {
    "self": lambda x: sdpa(x, x.flip(-1), x**2),
    "many rows": lambda x: sdpa(x.reshape(2, 3, 48, 4), x[..., :4], x[..., 4:10]),
    "many rows, constant queries": lambda x: sdpa(fixed(2, 3, 30, 4), x[..., :4], x[..., 4:8]),
    "many rows, constant keys": lambda x: sdpa(x.reshape(2, 3, 48, 4), fixed(2, 3, 12, 4), x[..., :4]),
    "many rows, constant values": lambda x: sdpa(x.reshape(2, 3, 48, 4), x[..., :4], fixed(2, 3, 12, 4)),
    "constant queries": lambda x: sdpa(fixed(2, 3, 5, 16), x, x),
    "constant scores": lambda x: sdpa(fixed(*SHAPE), fixed(*SHAPE), x),
    "boolean mask with a blind row": lambda x: sdpa(x, x, x, MASK),
    "additive mask and a tensor scale": lambda x: sdpa(x, x, x, fixed(2, 1, 12, 12), scale=torch.tensor(0.7)),
    "causal": lambda x: sdpa(x, x, x, is_causal=True),
    "grouped keys": lambda x: sdpa(x, x[:, :1], x[:, 1:2], enable_gqa=True),
    "broadcast keys": lambda x: sdpa(x, x[:1], x[1:]),
    "no batch": lambda x: sdpa(x[0, 0], x[0, 1], x[1, 0]),
    "few rows used": lambda x: sdpa(x, x, x)[1, :, 7:9],
}
NORMALIZATION = {
    "layer norm": lambda x: F.layer_norm(x, [16], fixed(16), fixed(16), 0.1),
    "layer norm of a strided view": lambda x: F.layer_norm(x.transpose(1, 3), [12, 3]),
    "rms norm": lambda x: F.rms_norm(x, [16], fixed(16)),
}
FUSED = (
    ATTENTION
    | NORMALIZATION
    | {
        "norms without gains, written over": lambda x: (
            F.layer_norm(x, [16]).mul_(2) + F.rms_norm(x.mT, [12]).mT.add_(1)
        ),
        "activations": lambda x: F.gelu(x, approximate="tanh").mul_(2) * F.silu(x.mT).mT + F.gelu(x),
        "empty pieces": lambda x: torch.cat((x[..., :0], x[..., 8:] ** 2, -x[..., :8], x[..., 16:]), dim=-1).mul_(x),
        "joined with constants": lambda x: torch.concat([torch.cat([x, fixed(*SHAPE), x]), torch.cat([x.exp()])]),
        "joined unlike": lambda x: torch.cat([x, torch.tensor([]).to(x), torch.ones(SHAPE, dtype=torch.int32)], 1),
        "joined by other names": lambda x: torch.cat([x, x.exp()], axis=1) * torch.cat(tensors=[x, x], dim=1),
        "in place through views": written_through_views,
        "a sparse constant": lambda x: x * torch.cat([fixed(2, 16).to_sparse()] * 2)[3].to_dense(),
    }
)
CASES = {
    rules.pointwise: {
        "gelu": F.gelu,
        "gate": lambda x: F.silu(x[..., :8]) * x[..., 8:],
        "square by itself": lambda x: x * x,
        "broadcast product": lambda x: x * x[:, :1, :, :1] + x[0] / (2 + x[:, :, :1]),
        "two broadcasts": lambda x: x[..., :1] * x[..., :1, :],
        "hand-written rms norm": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        "three inputs": lambda x: torch.addcmul(x, x.flip(0), x.flip(1), value=3),
        "transposed": lambda x: x.mT.exp() - 2 * x.mT,
        "scalar": lambda x: x.sum().cos() * x[0, 0, 0, 0],
        "clamp": lambda x: x.clamp(-0.5, 0.5),
        "in place through views": written_through_views,
        "values overwritten later": constant_changed_afterwards,
    },
    rules.movement: {
        "cat with a constant": lambda x: torch.cat([x, fixed(*SHAPE), x[..., :3] ** 2], -1),
        "rotary": lambda x: x * fixed(16) + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
        "index and gather": lambda x: x[:, [2, 0, 0]].gather(-1, fixed(2, 3, 12, 5).abs().long()),
        "pad with NaN, then impute": lambda x: torch.where((p := F.pad(x, (1, 2), value=torch.nan)).isnan(), 1.0, p),
        "masked fill": lambda x: x.masked_fill(fixed(16) > 0, 7.0),
        "assignment by mask": assigned,
        "copy of a permutation": lambda x: x.permute(3, 1, 0, 2).contiguous().roll(1, 0),
    },
    rules.constant_product: {
        "linear layer": lambda x: F.linear(x, fixed(5, 16), fixed(5)),
        "constant on the left": lambda x: fixed(7, 12) @ x[0, 0],
        "batched": lambda x: fixed(3, 4, 12) @ (x[0] @ fixed(3, 16, 2)),
    },
    rules.reduction: {"sum and mean": lambda x: x.sum((0, -1)) * x.mean(-1, keepdim=True)[0, :, :, 0]},
    rules.normalization: NORMALIZATION,
    attention.attention: ATTENTION,
    rules.general: {
        "softmax": lambda x: x.softmax(-2),
        "product of two dependent factors": lambda x: x @ x.mT,
        "solve": lambda x: torch.linalg.solve(x[..., :12] + 9 * torch.eye(12), x[..., 12:]),
        "several outputs": lambda x: torch.mul(*torch.var_mean(x, -1)) + x.sort(-1).values[..., 3],
        "accumulating assignment": lambda x: x[0].index_put((torch.tensor([1, 1]),), x[1, :2], accumulate=True),
        "layer norm with a dependent gain": lambda x: F.layer_norm(x, [16], x[0, 0, 0]),
        "attention with a dependent mask": lambda x: sdpa(x, x, x, x[..., :12]),
    },
}


@pytest.fixture(params=["one tile", "many tiles"])
def tiling(request, monkeypatch):
    threads = torch.get_num_threads()
    if request.param == "many tiles":
        monkeypatch.setattr(workspace, "CPU_TILE", 700)
        monkeypatch.setattr(workspace, "ELEMENTS", 300)
        monkeypatch.setattr(workspace, "STRIP", 4)
        is_native = onednn.has_native_blas()
        monkeypatch.setattr(onednn, "has_native_blas", lambda: not is_native)
        monkeypatch.setattr(fused, "SCORES_IN_CACHE", 50)
        torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("tiling")
@pytest.mark.parametrize(("rule", "name"), [(rule, name) for rule, cases in CASES.items() for name in cases])
def test_rule(y, rule, name):
    g, y = around(CASES[rule][name]), y[:10]
    assert rule in [step.rule.apply for step in Tape(g, y, block_scores=False).entries]
    torch.testing.assert_close(hessian(g, y, "one-pass"), hessian(g, y, "columns"), rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", ATTENTION)
def test_blocked_scores(y, name):
    fast, plain = (hessian(around(ATTENTION[name]), y[:10], e, block_scores=True) for e in ("one-pass", "columns"))
    torch.testing.assert_close(fast, plain, rtol=0, atol=1e-11)


@pytest.mark.usefixtures("tiling")
@pytest.mark.parametrize("name", FUSED)
def test_fused_products_match_plain_ones(y, name, monkeypatch):
    monkeypatch.setattr(fused.FusedLayers, "smallest", 0)
    g, weights, directions = around(FUSED[name]), fixed(3), fixed(len(y), 2)
    fast = Derivatives(g, y, fused=True).hessian_operator(weights).in_parallel(directions)
    torch.testing.assert_close(fast, Derivatives(g, y).hessian_operator(weights) @ directions, rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", ATTENTION)
def test_eager_attention_matches_the_native_kernel(y, name):
    eager, native = (Derivatives(around(ATTENTION[name]), y, native=native) for native in (False, True))
    torch.testing.assert_close((eager.predictions, eager.gradients), (native.predictions, native.gradients))


@pytest.mark.parametrize("operator", [None, lambda X, P: P * X], ids=["missing", "changed"])
def test_fused_products_fall_back_when_a_private_operator_fails(y, monkeypatch, request, operator):
    g, weights, direction = around(ATTENTION["self"]), fixed(3), fixed(len(y))
    monkeypatch.setattr(fused.FusedLayers, "smallest", 0)
    monkeypatch.setattr(fused, "_through_softmax", operator)
    fused.are_sound.cache_clear()
    request.addfinalizer(fused.are_sound.cache_clear)
    with pytest.warns(tfmcert.TfmcertWarning, match="slower Hessian products"):
        found = Derivatives(g, y, fused=True).hessian_operator(weights) @ direction
    assert torch.equal(found, Derivatives(g, y).hessian_operator(weights) @ direction)


@pytest.mark.parametrize("name", [name for cases in CASES.values() for name in cases])
def test_a_program_cut_wherever_it_may_be_has_the_plain_derivatives(y, name):
    g = around(next(cases[name] for cases in CASES.values() if name in cases))
    program = record_program(g, y, block_scores=False, tile_bytes=3000)
    cuts = np.flatnonzero(np.isfinite(planning._crossing_bytes(program))).tolist()
    plan = planning.Plan(*planning._blocks(program, cuts), 0, 1)
    weights, directions, plain = fixed(3), fixed(3, len(y)), Derivatives(g, y)
    recomputation = Recomputation(program, plan, y, EagerAttention, width=2)
    found = recomputation.gradients(torch.eye(3).to(y)), recomputation.linearize(weights)[1](directions)
    expected = plain.gradients, (plain.hessian_operator(weights) @ directions.T).T
    assert len(plan.blocks) > 8
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)
