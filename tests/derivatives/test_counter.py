import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from multiprocessing.pool import ThreadPool

import joblib
import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tfmcert.derivatives.counter import count

BATCH, ROWS, WIDTH, HEADS, HIDDEN, LAYERS = 2, 50, 32, 4, 64, 3
MODES = [nullcontext, torch.no_grad, torch.inference_mode]


@pytest.fixture(scope="module")
def transformer():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, LAYERS).eval()


@pytest.mark.parametrize("dry", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_operations_agree_with_the_formula_for_a_transformer(transformer, mode, dry):
    tokens = BATCH * ROWS
    products = 2 * tokens * (4 * WIDTH**2 + 2 * WIDTH * HIDDEN)
    attention = tokens * ROWS * (4 * WIDTH + HEADS)
    biases, residuals, norms, activation = 5 * WIDTH + HIDDEN, 2 * WIDTH, 2 * WIDTH, HIDDEN
    expected = LAYERS * (products + attention + tokens * (biases + residuals + norms + activation))
    x = torch.randn(BATCH, ROWS, WIDTH)
    with mode():
        counted = count(lambda: transformer(x), dry=dry)
    assert counted.flops.total() == expected
    assert counted.flops["TransformerEncoder.layers.*.linear1"] == LAYERS * tokens * HIDDEN * (2 * WIDTH + 1)
    assert counted.weights.total() == 4 * sum(parameter.numel() for parameter in transformer.parameters())


@pytest.mark.parametrize("mode", MODES)
def test_a_dry_count_is_the_real_one_for_less_effort_and_training_stays_real(transformer, mode):
    x, outputs = torch.randn(BATCH, ROWS, WIDTH), []
    with mode():
        real, dry = (count(lambda: outputs.append(transformer(x)), dry=dry) for dry in (False, True))
        assert torch.allclose(outputs[0], transformer(x), atol=1e-5)
    assert (dry.flops, dry.peak) == (real.flops, real.peak)
    assert torch.equal(*outputs) == (dry.effort == real.effort) == (mode is nullcontext)


def test_attention_costs_the_same_operations_and_more_bytes_when_it_is_written_out():
    q, k, v = torch.randn(3, 1, 2, 200, 8)
    fused = count(lambda: F.scaled_dot_product_attention(q, k, v))
    plain = count(lambda: (q @ k.mT).softmax(-1) @ v)
    assert fused.flops == plain.flops
    assert plain.peak.total() == 2 * (2 * 200 * 200 * 4) > 10 * fused.peak.total()


def test_the_peak_follows_what_is_alive():
    older = torch.ones(1000)

    def work():
        older.mul_(2)[:500].view(5, 100).t()
        first = older + 1
        del first
        kept = [older.double(), torch.from_numpy(np.ones(100))]
        torch.add(older, 1, out=torch.empty(0))
        return kept

    assert count(work).peak.total() == 8000 + 800 + 4000


def test_garbage_in_cycles_is_freed_at_fixed_points():
    class Untidy(nn.Module):
        def forward(self):
            cycle = [torch.ones(1000)]
            cycle.append(cycle)
            return [[] for _ in range(5000)]

    network = Untidy()
    assert count(lambda: [network() for _ in range(5)]).peak == {"Untidy": 4000}


def in_threads(task):
    threads = [threading.Thread(target=task) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))


def in_executor(task):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: task(), range(4)))


def in_pool(task):
    with ThreadPool(3) as pool:
        pool.map(lambda _: task(), range(4))


def in_joblib(task):
    joblib.Parallel(3, prefer="threads")(joblib.delayed(task)() for _ in range(4))


@pytest.mark.parametrize(("spread", "at_once"), [(in_threads, 4), (in_executor, 1), (in_pool, 1), (in_joblib, 1)])
def test_other_threads_are_counted_however_they_interleave(spread, at_once):
    x = torch.ones(20, 20)
    counted = count(lambda: spread(lambda: (x @ x).shape))
    assert (counted.flops.total(), counted.peak.total()) == (4 * 2 * 20**3, at_once * 1600)


def test_free_memory_is_the_same_on_every_machine():
    assert count(lambda: torch.ones(psutil.virtual_memory().available // 2**30)).peak.total() == 16 * 4


def test_an_error_passes_through_and_leaves_the_process_as_it_was():
    def settings():
        hooks = len(nn.modules.module._global_forward_hooks)
        return gc.isenabled(), torch.backends.mha.get_fastpath_enabled(), threading.Thread.start, hooks

    before = settings()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        count(lambda: nn.Linear(3, 3)(torch.ones(2, 4)))
    assert settings() == before


def test_lazy_and_sparse_tensors_are_no_obstacle():
    assert count(lambda: nn.LazyLinear(3)(torch.eye(4).to_sparse() @ torch.ones(4, 2))).flops["LazyLinear"] >= 60
