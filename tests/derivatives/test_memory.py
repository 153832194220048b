"""The budget: where it comes from, that derivatives keep to it, and that they are the same within it."""

import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tfmcert
from tfmcert.derivatives import memory
from tfmcert.derivatives import memory as limits
from tfmcert.derivatives.products import Derivatives
from tfmcert.errors import UnavailableError

CPU, GIB = torch.device("cpu"), 2**30


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside held at once."""

    now = most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {id(leaf.untyped_storage()) for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if id(storage) not in given:
                self.change(storage.nbytes())
                weakref.finalize(storage, self.change, -storage.nbytes())
        return result

    def change(self, size):
        self.now += size
        self.most = max(self.most, self.now)


def fixed(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


def transformer(rows, layers, inside=lambda h: h):
    features, up, down = fixed(1, 2, rows, 4), fixed(64, 4), fixed(4, 64) / 8

    def g(y):
        h = features + F.pad(y, (0, rows - len(y)))[:, None]
        for _ in range(layers):
            h = h + F.scaled_dot_product_attention(h, h.flip(-1), h, is_causal=True)
            h = F.layer_norm(h + F.linear(F.gelu(F.linear(inside(h), up)), down), [4])
        return h[0, 0, -2:, 0]

    return g


def products(g, y, **options):
    derivatives = Derivatives(g, y, **options)
    found = derivatives.gradients, derivatives.hessian_operator(fixed(2)).in_parallel(fixed(len(y), 2))
    return derivatives.is_recomputing, (derivatives.predictions, *found)


@pytest.mark.parametrize(
    ("rows", "layers", "options"),
    [(64, 6, {}), (64, 6, {"block_scores": True}), (512, 1, {"fused": True})],
    ids=["deep", "deep with blocked scores", "one large attention"],
)
def test_products_keep_to_a_budget_that_the_whole_graph_would_break(y, rows, layers, options):
    g = transformer(rows, layers)
    with Peak() as whole:
        was_recomputing, expected = products(g, y, **options)
    with memory.limited(budget := int(0.6 * whole.most)), Peak() as bounded:
        is_recomputing, found = products(g, y, **options)
    assert (was_recomputing, is_recomputing) == (False, True)
    assert bounded.most < budget
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)


UP, GATE, DOWN = fixed(512, 4), fixed(512, 4).flip(0), fixed(4, 512) / 32


def halves(h):
    first, second = F.linear(h, torch.cat([UP, GATE])).chunk(2, -1)
    return F.linear(F.silu(first) * second, DOWN)


def masked_meanwhile(h):
    wide, is_positive = F.linear(h, UP), h > 0
    return torch.where(is_positive, F.linear(wide.tanh(), DOWN), h)


FEED_FORWARD = {
    "plain": lambda h: h + F.linear(F.gelu(F.linear(h, UP, UP[:, 0])), DOWN),
    "gated": lambda h: h + F.linear(F.silu(F.linear(h, UP)) * F.linear(h, GATE), DOWN),
    "in halves": lambda h: h + halves(h),
    "masked meanwhile": masked_meanwhile,
    "added in place": lambda h: h.add_(F.linear(F.linear(h, UP).tanh() * UP[:, 1], DOWN)),
    "transposed": lambda h: F.linear(F.gelu(F.linear(h.transpose(0, 1), UP)), DOWN).view(-1, 3, 4).transpose(0, 1),
}


def with_wide_layers(layer):
    def g(y):
        h = fixed(3, 101, 4) + F.pad(y, (0, 101 - len(y)))[:, None]
        for _ in range(2):
            h = F.layer_norm(layer(h + h.mean(1, keepdim=True)), [4])
        return h[0, -2:, 0]

    return g


@pytest.mark.parametrize("layer", FEED_FORWARD)
def test_a_wide_feed_forward_layer_is_taken_a_few_rows_at_a_time(y, layer):
    g = with_wide_layers(FEED_FORWARD[layer])
    with Peak() as whole:
        _, expected = products(g, y)
    with memory.limited(budget := 5 * memory.estimate(g, y).footprint.largest), Peak() as bounded:
        _, found = products(g, y)
    assert bounded.most < budget < whole.most
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("across", [lambda u: u.cumsum(1), lambda u: u * u.mean(1, keepdim=True), lambda u: u * u[0]])
def test_a_layer_that_mixes_its_rows_is_not_split(y, across):
    g = with_wide_layers(lambda h: F.linear(across(F.linear(h, UP)).tanh(), DOWN))
    with memory.limited(5 * memory.estimate(g, y).footprint.largest), pytest.raises(UnavailableError, match="GiB; use"):
        products(g, y)


@pytest.mark.parametrize("model", ["tabicl-v2", "tabpfn-v2.6", "tabpfn-v3", "tabdpt-v1.2", "tabfm"])
def test_every_miniature_has_the_same_products_in_blocks(task, model):
    X, y, X_query = task
    g = tfmcert.label_map(model, X, y, X_query[:2], weights="miniature")
    _, expected = products(g, g.labels)
    with memory.limited(int(0.7 * memory.estimate(g, g.labels).footprint.needed(2))):
        is_recomputing, found = products(g, g.labels)
    assert is_recomputing
    for ours, plain in zip(found, expected, strict=True):
        assert (ours - plain).norm() < 1e-4 * plain.norm()


def test_a_verdict_is_the_same_under_a_tight_budget(y):
    g = transformer(64, 3)
    with memory.limited(memory.estimate(g, y).footprint.needed(2) // 2):
        tight = tfmcert.certify(g, y, "sketch", stop_above=0)
    roomy = tfmcert.certify(g, y, "sketch", stop_above=0)
    assert (tight.verdict, tight.x_sep_lower) == ("joint", pytest.approx(roomy.x_sep_lower))


def test_the_estimate_holds_one_layer_and_is_made_once(y):
    network, calls = transformer(64, 12), []

    def g(y):
        calls.append(None)
        return network(y)

    with memory.limited(None):
        with Peak() as peak:
            saved = memory.estimate(g, y).footprint.saved
        Derivatives(g, y), Derivatives(g, y + 0.1, native=True)
    assert peak.most < saved / 4
    assert len(calls) == 3


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


def hooked(h):
    if h.requires_grad:
        h.register_hook(lambda adjoint: 2 * adjoint)
    return h


@pytest.mark.parametrize(
    ("cause", "inside"),
    [
        ("backward pass of its own", Doubled.apply),
        ("sets a hook", hooked),
        ("other predictions", F.dropout),
        ("of ", torch.vmap(torch.sin)),
    ],
)
def test_a_map_that_cannot_be_repeated_is_refused_with_the_cause(y, cause, inside):
    g = transformer(64, 6, inside)
    tight = memory.limited(memory.estimate(g, y).footprint.needed(2) // 2)
    with tight, pytest.raises(UnavailableError, match=f"needs about .* cannot be recomputed .* {cause}"):
        Derivatives(g, y)


def test_autocast_and_no_grad_inside_the_map_are_repeated(y):
    def inside(h):
        with torch.no_grad():
            scale = h.abs().amax()
        with torch.autocast("cpu"):
            lowered = h.float() @ torch.eye(4)
        assert lowered.dtype == torch.bfloat16
        return lowered.double() / scale

    g = transformer(64, 4, inside)
    with memory.limited(memory.estimate(g, y).footprint.needed(2) // 2):
        is_recomputing, (predictions, gradients, _) = products(g, y)
    whole = Derivatives(g, y)
    assert is_recomputing
    torch.testing.assert_close((predictions, gradients), (whole.predictions, whole.gradients))


@pytest.mark.parametrize("recomputing", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_labels_weights_and_directions_may_come_from_inference_mode(y, recomputing, fused):
    g = transformer(64, 4)
    _, expected = products(g, y)
    half = memory.estimate(g, y).footprint.needed(2) // 2
    with memory.limited(half if recomputing else None), torch.inference_mode():
        is_recomputing, found = products(g, y.clone(), fused=fused)
    assert is_recomputing == recomputing
    torch.testing.assert_close(found, expected)


def test_budgets_nest():
    with memory.limited(GIB):
        with memory.limited(None), memory.limited(5):
            assert memory.budget(None, CPU) == 5
        with memory.limited(None):
            assert (memory.budget(None, CPU), memory.budget(7, CPU)) == (GIB, 7)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has 64 GiB available, of which this process holds one."""
    monkeypatch.setattr(limits.psutil, "virtual_memory", lambda: type("", (), {"available": 64 * GIB}))
    monkeypatch.setattr(limits.psutil.Process, "memory_info", lambda _: type("", (), {"rss": GIB}))
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)

    def configure(settings):
        for name, value in settings.items():
            if name.startswith("SLURM"):
                monkeypatch.setenv(name, str(value))
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{value}\n")

    return configure


MACHINES = {
    "no limit": ({"membership": "0::/", "memory.max": "max"}, 64),
    "a container": ({"membership": "0::/", "memory.max": 8 * GIB}, 7),
    "a parent's limit": ({"membership": "0::/job/step", "job/memory.max": 4 * GIB, "job/step/memory.max": "max"}, 3),
    "siblings": ({"membership": "0::/", "memory.max": 8 * GIB, "memory.stat": f"anon {3 * GIB}\nfile {GIB}"}, 5),
    "v1": ({"membership": "5:cpu:/\n4:memory:/slurm/job", "memory/slurm/job/memory.limit_in_bytes": 6 * GIB}, 5),
    "v1 in a container": ({"membership": "4:memory:/docker/abc", "memory/memory.limit_in_bytes": 3 * GIB}, 2),
    "v1 without a limit": ({"membership": "4:memory:/", "memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
    "SLURM by node": ({"SLURM_MEM_PER_NODE": 4096}, 3),
    "SLURM by core": ({"SLURM_MEM_PER_CPU": 2048, "SLURM_CPUS_ON_NODE": 3}, 5),
    "SLURM's whole node": ({"SLURM_MEM_PER_NODE": 0}, 64),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_default_budget_is_most_of_the_tightest_limit(machine, name):
    settings, free = MACHINES[name]
    machine(settings)
    assert memory.budget(None, CPU) == int(0.8 * free * GIB)


@pytest.mark.parametrize("size", [2, 7])
def test_weights_are_held_against_what_is_free(machine, size):
    machine(MACHINES["a container"][0])
    with pytest.raises(UnavailableError, match="take 7 GiB") if size == 7 else nullcontext():
        memory.require_room_for_weights("a model", size * GIB)
