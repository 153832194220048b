"""Fit the sweeps to a memory budget, and shrink them when memory runs out all the same."""

from itertools import combinations
from math import ceil, prod

import torch

from tfmcert.derivatives import memory
from tfmcert.derivatives.one_pass import rules
from tfmcert.derivatives.one_pass.sites import Site
from tfmcert.derivatives.one_pass.steps import Step, Tape
from tfmcert.derivatives.one_pass.sweep import sweep, with_last_uses
from tfmcert.derivatives.threads import thread_count
from tfmcert.progress import Progress, part

MAX_BLOCKS = 16
"""Each pair of blocks takes a sweep, so with more of them the engine is slower than `columns`."""


def hessian_parts(tape: Tape, budget: int, by_site: bool, progress: Progress) -> dict[Site, torch.Tensor]:
    """Hessians (queries, n, n) that sum to the whole."""
    n = tape.gradients.shape[1]
    blocks = _fewest_blocks(tape, budget, by_site)
    while True:
        try:
            return _assemble(tape, blocks, by_site, progress)
        except (RuntimeError, MemoryError) as error:
            if not memory.is_exhausted(error) or blocks >= n:
                raise
        blocks = min(n, 2 * blocks)


def _assemble(tape: Tape, blocks: int, by_site: bool, progress: Progress) -> dict[Site, torch.Tensor]:
    """An entry needs both of its labels' tangents in one sweep, so every pair of blocks gets one."""
    queries, n = tape.gradients.shape
    pairs = [torch.cat(pair) for pair in combinations(torch.arange(n).tensor_split(blocks), 2)]
    if len(pairs) == 1:
        return sweep(tape, pairs[0], by_site, progress)
    parts: dict[Site, torch.Tensor] = {}
    for index, columns in enumerate(pairs):
        for site, block in sweep(tape, columns, by_site, part(progress, index, len(pairs))).items():
            if site not in parts:
                parts[site] = block.new_zeros(queries, n, n)
            parts[site][:, columns[:, None], columns] = block
    return parts


def _fewest_blocks(tape: Tape, budget: int, by_site: bool) -> int:
    n = tape.gradients.shape[1]
    fixed, per_direction = footprint(tape, by_site)
    for blocks in range(2, min(n, MAX_BLOCKS) + 1):
        if (needed := fixed + per_direction * min(n, 2 * ceil(n / blocks))) <= budget:
            return blocks
    raise memory.refusal(f"the exact Hessian of {n} labels", needed, budget, "--method sketch or fewer rows")


def footprint(tape: Tape, by_site: bool) -> tuple[int, int]:
    """Bytes that a sweep needs whatever its width, and bytes for each direction that it carries."""
    queries, n = tape.gradients.shape
    threads = thread_count(tape.gradients)
    held: dict[int, int] = {}
    peak = values = adjoints = 0
    for step, finished in with_last_uses(tape):
        held[step.output.storage] = step.output.capacity
        peak = max(peak, sum(held.values()) + _scratch(step, queries, threads))
        values += step.output.capacity
        adjoints += 0 if step.adjoint is None else step.adjoint.numel()
        for storage in finished:
            held.pop(storage, None)
    sites = len({step.site for step in tape.steps if step.adjoint is not None}) if by_site else 0
    sums = (2 * threads + 3 + 2 * sites) * queries * n * n
    size = tape.gradients.element_size()
    return size * (values + adjoints + sums), size * peak


def _scratch(step: Step, queries: int, threads: int) -> int:
    """Elements per direction that a rule holds besides its tangents."""
    copies = sum(prod(place.shape) for place in (*step.inputs, step.output))
    if step.rule is not rules.ATTENTION:
        return copies
    heads = prod(step.output.shape[:-2])
    return copies * (queries + 3) * min(threads, heads) // heads
