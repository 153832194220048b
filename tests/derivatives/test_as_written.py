"""Networks as people write them, each against the same network written the plain way."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import tfmcert
from tfmcert.derivatives import footprint
from tfmcert.derivatives.engines import compute_hessians
from tfmcert.derivatives.fused import FusedLayers
from tfmcert.derivatives.products import Derivatives
from tfmcert.errors import AssumptionError

N = 8


def fixed(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


def network(attend):
    def g(y):
        h = fixed(2, N, 4) + y[:, None] * fixed(4)
        return (h + attend(h)).tanh().sum((0, 2))[:2]

    return g


def plain(h):
    return F.scaled_dot_product_attention(h, h.flip(-1), h.sin())


def scores(h):
    return h @ h.flip(-1).mT / 2


def by_exponentials(h):
    raised = (scores(h) - scores(h).amax(-1, keepdim=True)).exp()
    return (raised / raised.sum(-1, keepdim=True)) @ h.sin()


WRITINGS = {
    "checkpoint": lambda h: checkpoint(plain, h, use_reentrant=False),
    "reentrant checkpoint": lambda h: checkpoint(plain, h, use_reentrant=True),
    "sequential checkpoints": partial(checkpoint_sequential, [plain, nn.Identity()], 2, use_reentrant=True),
    "compiled": lambda h: torch.compile(plain)(h),
    "by hand": lambda h: F.dropout(scores(h).softmax(-1), 0.1, training=False) @ h.sin(),
    "by einsum": lambda h: torch.einsum("bij,bje->bie", F.softmax(scores(h), -1), h.sin()),
    "by broadcasting": lambda h: (scores(h).log_softmax(-1).exp()[..., None] * h.sin()[:, None]).sum(2),
    "by exponentials": by_exponentials,
}


@pytest.fixture(params=["one-pass", "columns", "fused", "recomputed"])
def hessian(request, monkeypatch, y):
    monkeypatch.setattr(FusedLayers, "smallest", 0)

    def compute(g, block_scores=False):
        if request.param in ("one-pass", "columns"):
            return compute_hessians(g, y[:N], request.param, block_scores=block_scores).values
        with monkeypatch.context() as patch:
            if request.param == "recomputed":
                patch.setattr(footprint.Footprint, "needed", lambda *_: 2**60)
            derivatives = Derivatives(g, y[:N], fused=True, block_scores=block_scores)
        return torch.stack([derivatives.hessian_operator(derivatives.only(q)) @ torch.eye(N) for q in range(2)])

    return compute


@pytest.mark.parametrize("name", WRITINGS)
def test_the_writing_changes_neither_the_hessian_nor_what_blocking_leaves(y, hessian, name):
    whole, blocked = (compute_hessians(network(plain), y[:N], "columns", block_scores=b).values for b in (False, True))
    assert (whole - blocked).norm() > 0.1
    torch.testing.assert_close(hessian(network(WRITINGS[name])), whole)
    torch.testing.assert_close(hessian(network(WRITINGS[name]), block_scores=True), blocked)


def test_stock_multi_head_attention_with_trainable_weights(y, hessian):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(4, 2, batch_first=True).double()
    stock, asked = network(lambda h: layer(h, h, h)[0]), network(lambda h: layer(h, h, h, need_weights=False)[0])
    torch.testing.assert_close(hessian(stock, True), tfmcert.hessian(asked, y[:N], "columns", block_scores=True))
    reading = network(lambda h: torch.add(layer(h, h, h)[0], layer(h, h, h)[1][..., :4]))
    torch.testing.assert_close(hessian(reading)[0], torch.autograd.functional.hessian(lambda y: reading(y)[0], y[:N]))


def test_scores_are_blocked_over_constant_values_and_not_in_a_trainable_readout(hessian):
    bins = nn.Parameter(fixed(N, 2))
    assert not hessian(lambda y: (scores(y[:, None] + fixed(N, 4)).softmax(-1) @ fixed(N))[:2], True).any()
    assert hessian(lambda y: y.softmax(0) @ bins.tanh(), True).any()


def test_checkpoints_work_as_before_once_the_map_has_returned(y):
    calls = []
    tfmcert.hessian(network(WRITINGS["checkpoint"]), y[:N])
    for reentrant in (False, True):
        checkpoint(
            lambda x: calls.append(x) or x.sin(), y.clone().requires_grad_(), use_reentrant=reentrant
        ).sum().backward()
    assert len(calls) == 4


def test_a_map_may_take_gradients_of_its_own(y):
    def g(y):
        return torch.func.grad(lambda w: (F.gelu(fixed(N, 4) @ w) - y).square().sum())(fixed(4))[:2].tanh()

    expected = torch.autograd.functional.hessian(lambda y: g(y)[0], y[:N])
    torch.testing.assert_close(
        Derivatives(g, y[:N], fused=True).hessian_operator(torch.eye(2)[0]) @ torch.eye(N), expected
    )


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, adjoint):
        return ctx.saved_tensors[0].cos() * adjoint


with torch.inference_mode():
    FROM_INFERENCE = fixed(N)

IMPOSSIBLE = {
    "Sine is once_differentiable.*black-box": lambda y: Sine.apply(y).sum(),
    "differentiated twice.*cdist.*replace that operation": lambda y: torch.cdist(y[:, None], fixed(3, 1), p=3).sum(),
    "make that write out of place": lambda y: y.tanh().mul_(2).sum(),
    "look for detach, no_grad or NumPy": lambda y: torch.from_numpy(y.numpy()).sum(),
    "clone it outside": lambda y: (y * FROM_INFERENCE).sum(),
}


@pytest.mark.parametrize("remedy", IMPOSSIBLE)
def test_what_cannot_work_is_refused_with_the_remedy(y, remedy):
    with pytest.raises(AssumptionError, match=remedy):
        tfmcert.hessian(IMPOSSIBLE[remedy], y[:N])
