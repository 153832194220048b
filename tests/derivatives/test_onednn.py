"""The oneDNN route takes only large float32 products. Here it takes every one, against float64 references."""

import pytest
import torch
import torch.nn.functional as F

import tfmcert
from tfmcert.derivatives import onednn
from tfmcert.derivatives.counter import count
from tfmcert.derivatives.fused import FusedLayers
from tfmcert.derivatives.products import Derivatives
from tfmcert.models.calls import lazy_copy

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")

LAYOUTS = {
    "contiguous": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.T.contiguous().T,
    "strided": lambda matrix: matrix.repeat_interleave(2, 1)[:, ::2],
    "offset": lambda matrix: torch.cat([matrix, matrix])[len(matrix) :],
    "broadcast": lambda matrix: matrix[:1].expand_as(matrix),
}


def fixed(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / shape[-1] ** 0.5


@pytest.fixture
def products(monkeypatch):
    calls, product = [], onednn.product
    for name, value in (("is_faster", lambda: True), ("LARGE", 1), ("THIN", 1)):
        monkeypatch.setattr(onednn, name, value)
    monkeypatch.setattr(FusedLayers, "smallest", 0)
    monkeypatch.setattr(onednn, "product", lambda left, right: calls.append(left.shape) or product(left, right))
    return calls


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_any_layout_in_full_float32(left, right):
    first, second = LAYOUTS[left](fixed(70, 90)), LAYOUTS[right](fixed(90, 80))
    torch.testing.assert_close(
        onednn.product(first, second).double(), first.double() @ second.double(), rtol=0, atol=1e-6
    )


def block(y):
    tokens = F.linear(y[None, :, None], fixed(16, 1).to(y), fixed(16).to(y)) + fixed(len(y), 16).to(y)
    heads = F.layer_norm(tokens, [16]).view(1, -1, 2, 8).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
    hidden = F.linear(mixed, fixed(32, 16).to(y)).mul_(2)
    return F.linear(F.gelu(hidden), fixed(3, 32).to(y)).sum((0, 1))


@pytest.mark.parametrize("route", ["one-pass", "fused"])
def test_both_routes_match_columns(y, products, route):
    expected = tfmcert.hessian(block, y, "columns")
    assert not products
    if route == "one-pass":
        found = tfmcert.hessian(block, y.float(), route)
    else:
        derivatives = Derivatives(block, y.float(), fused=True)
        found = torch.stack([derivatives.hessian_operator(derivatives.only(q)) @ torch.eye(len(y)) for q in range(3)])
    assert products
    assert (found - expected).norm() < 1e-5 * expected.norm()


@pytest.fixture
def layers(products, monkeypatch):
    """The shapes of the weights that oneDNN was given."""
    calls, for_reading = [], onednn._for_reading
    monkeypatch.setattr(onednn, "_for_reading", lambda weight: calls.append(weight.shape) or for_reading(weight))
    with onednn.linear_layers():
        yield calls


@pytest.mark.parametrize("inputs", LAYOUTS)
@pytest.mark.parametrize("weights", LAYOUTS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_linear_layer_in_any_layout(inputs, weights, has_bias, layers):
    x, weight = LAYOUTS[inputs](fixed(70, 90)).unflatten(0, (7, 10)), lazy_copy(LAYOUTS[weights](fixed(80, 90)))
    bias = fixed(160)[::2] if has_bias else None
    with torch.inference_mode():
        found = F.linear(x, weight, bias)
    expected = x.double() @ weight.double().T + (bias.double() if has_bias else 0)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-6)
    assert layers == [weight.shape]


def test_a_lazy_copy_of_the_weights_stays_lazy_and_follows_its_own_writes(layers):
    original, x = fixed(80, 90), fixed(70, 90)
    weight = lazy_copy(original)
    with torch.no_grad():
        before = F.linear(x, weight)
        assert torch._C._is_cow_tensor(weight)
        torch.testing.assert_close(F.linear(x, weight.mul_(2)), 2 * before)
        torch.testing.assert_close(F.linear(x, original), before)


def test_linear_layers_leave_gradients_counts_other_dtypes_and_errors_to_torch(layers):
    x, weight = fixed(70, 90), fixed(80, 90)
    assert F.linear(x, weight.clone().requires_grad_()).requires_grad
    with torch.no_grad():
        assert count(lambda: F.linear(x, weight)).flops.total() == 2 * 70 * 90 * 80
        assert F.linear(x.double(), weight.double()).dtype == torch.float64
        with torch.autocast("cpu"):
            assert F.linear(x, weight).dtype == torch.bfloat16
        for wrong in ((x.double(), weight), (x[:, 1:], weight), (x, weight, fixed(79))):
            with pytest.raises(RuntimeError):
                F.linear(*wrong)
    assert layers == []
