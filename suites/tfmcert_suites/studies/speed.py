"""`python -m tfmcert_suites.studies.speed`: each method against the paper's, as ratios within one run."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any
from unittest import mock

import numpy as np
import torch
import typer
from torch.utils.flop_counter import FlopCounterMode

import tfmcert
from tfmcert.data.contexts import draw_context
from tfmcert.data.sources import load_table
from tfmcert.derivatives import onednn
from tfmcert.derivatives.attention import EagerAttention
from tfmcert.derivatives.one_pass import kernels
from tfmcert.derivatives.one_pass.gram import Gram
from tfmcert.derivatives.one_pass.tile_threads import TileThreads
from tfmcert.models.model import LabelMap, Model
from tfmcert_suites.studies.markdown import print_header, print_row

CASES = {"tabicl-v2": 256, "tabpfn-v3": 128, "tabpfn-v2.6": 128, "tabdpt-v1.2": 128}
QUERIES, TIMED_COLUMNS, CHUNK = 4, 8, 4


def main(
    models: Annotated[list[str] | None, typer.Argument(help="By default the four that fit at released size.")] = None,
    weights: str = "random",
    data: str = "kin8nm",
    rows: Annotated[int | None, typer.Option(help="By default 256 for TabICL and 128 for the others.")] = None,
    peers: Annotated[bool, typer.Option(help="For the first model, also time the sketch and torch.func.")] = True,
    flops: Annotated[bool, typer.Option(help="Count the engine's matrix products, in one more run.")] = False,
) -> None:
    print(f"{torch.get_num_threads()} threads; the best float32 matrix product runs at {_best_gflops():.0f} GFLOP/s\n")
    print_header("model", "weights", "rows", "method", "seconds", "against the paper's", "peak GiB", "note")
    for position, model in enumerate(models or CASES):
        n = rows or CASES.get(model, 128)
        methods = [paper, exact, *([sketch, verdict, torch_func] if peers and position == 0 else [])]
        for method in methods + [count_flops] * flops:
            # A process each, so that the peak is the method's own.
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
                seconds, note, peak = pool.submit(_measure, method, model, weights, data, n).result()
            if method is paper:
                reference = seconds
            print_row(
                [
                    model,
                    weights,
                    n,
                    method.__doc__,
                    f"{seconds:.0f}",
                    f"{reference / seconds:.1f}x",
                    peak,
                    note,
                ]
            )


def _measure(
    method: Callable[[LabelMap], tuple[float, str]], model: str, weights: str, data: str, rows: int
) -> tuple[float, str, float]:
    context = draw_context(load_table(data), rows, QUERIES)
    g = Model(model, weights).label_map(context.X, context.y, context.X_query)
    seconds, note = method(g)
    return (
        seconds,
        note,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20),
    )


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def paper(g: LabelMap) -> tuple[float, str]:
    """the paper's"""
    y = g.labels.requires_grad_()
    with EagerAttention():
        forward, predictions = _timed(lambda: g(y))
    backward, (gradient,) = _timed(lambda: torch.autograd.grad(predictions[0], y, create_graph=True))

    def column(index: int) -> Any:
        return torch.autograd.grad(gradient[index], y, retain_graph=True)

    column(0)  # the first is slower, and would flatter us
    columns, _ = _timed(lambda: [column(index) for index in range(TIMED_COLUMNS)])
    return forward + QUERIES * (backward + len(y) * columns / TIMED_COLUMNS), f"from {TIMED_COLUMNS} columns"


def exact(g: LabelMap) -> tuple[float, str]:
    """one-pass"""
    return _timed(lambda: tfmcert.hessian(g, g.labels, "one-pass"))[0], ""


def sketch(g: LabelMap) -> tuple[float, str]:
    """sketch with shares"""
    seconds, result = _timed(lambda: tfmcert.certify(g, g.labels, "sketch"))
    return seconds, f"{result.products} products"


def verdict(g: LabelMap) -> tuple[float, str]:
    """sketch to a verdict"""
    seconds, result = _timed(lambda: tfmcert.certify(g, g.labels, "sketch", stop_above=0))
    return seconds, f"{result.verdict} after {result.products} products"


def torch_func(g: LabelMap) -> tuple[float, str]:
    """torch.func, chunked"""
    y = g.labels

    def first_query(labels: torch.Tensor) -> torch.Tensor:
        with EagerAttention():
            return g(labels)[0]

    def columns(direction: torch.Tensor) -> Any:
        return torch.func.jvp(torch.func.grad(first_query), (y,), (direction,))[1]

    seconds, _ = _timed(lambda: torch.func.vmap(columns, randomness="same")(torch.eye(len(y))[:CHUNK]))
    return seconds * QUERIES * len(y) / CHUNK, f"vmap(jvp(grad)), from {CHUNK} columns"


def count_flops(g: LabelMap) -> tuple[float, str]:
    """one-pass, counting"""
    aten, counts, each = torch.ops.aten, [], TileThreads.each

    def in_place(total: Any, left: Any, right: Any, **_: Any) -> int:
        return int(2 * left.numel() * right[-1])

    def counted(self: TileThreads, tiles: Any, work: Callable[[Any, Gram], object]) -> None:
        def counting(tile: Any, gram: Gram) -> None:
            with FlopCounterMode(
                display=False, custom_mapping={aten.addmm_: in_place, aten.baddbmm_: in_place}
            ) as mode:
                work(tile, gram)
            counts.append(mode.get_total_flops())

        each(self, tiles, counting)

    def tallied(owner: Any, name: str, cost: Callable[..., int]) -> Any:
        """The products that torch's counter cannot see."""
        original = getattr(owner, name)

        def tallying(*args: Any, **kwargs: Any) -> Any:
            counts.append(cost(*args, **kwargs))
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, tallying)

    with (
        mock.patch.object(TileThreads, "each", counted),
        tallied(np, "matmul", lambda left, _, out: 2 * out.size * left.shape[-1]),
        tallied(kernels, "squares", lambda J: J.numel() * J.shape[-1]),  # symmetric, so half the cost
        tallied(onednn, "product", lambda left, right: 2 * left.numel() * right.shape[-1]),
    ):
        return exact(g)[0], f"{sum(counts) / 1e9:.0f} GFLOP in matrix products"


def _best_gflops(size: int = 2048) -> float:
    """By torch's BLAS, NumPy's or oneDNN."""
    matrix = torch.randn(size, size)
    products = [lambda: matrix @ matrix, lambda: matrix.numpy() @ matrix.numpy()]
    products += [lambda: onednn.product(matrix, matrix)] * onednn.is_faster()
    return 2 * size**3 / 1e9 / min(_timed(product)[0] for product in products for _ in range(5))


if __name__ == "__main__":
    typer.run(main)
