"""Fit the sweeps to a memory budget, and shrink them when memory runs out all the same.

There are two ways to save memory. Queries taken in groups need fewer adjoints, and each group repeats the tangents.
Labels taken in blocks need narrower tangents, and each pair of blocks takes a sweep.
"""

import warnings
from dataclasses import dataclass
from itertools import combinations, product
from math import ceil, comb, inf

import torch

from tfmcert.derivatives import memory
from tfmcert.derivatives.limits import release_freed
from tfmcert.derivatives.one_pass.needs import Needs
from tfmcert.derivatives.one_pass.sites import Site
from tfmcert.derivatives.one_pass.steps import Tape
from tfmcert.derivatives.one_pass.sweep import sweep
from tfmcert.errors import TfmcertWarning
from tfmcert.progress import Progress, part

MAX_BLOCKS = 16
"""A budget that calls for more is refused."""
SET_UP, TANGENTS, COLUMN = 16, 3, 12
"""Effort is counted in the curvature of one direction for one query. A direction's tangents cost about `TANGENTS`,
setting a sweep up adds `SET_UP` directions, and one plain Hessian product costs about `COLUMN`."""
NOTABLE_SLOWDOWN = 3


@dataclass(frozen=True)
class Split:
    group: int
    """Queries in one sweep."""
    blocks: int
    """Of labels. Two of them make one sweep over all."""

    def width(self, n: int) -> int:
        return min(n, 2 * ceil(n / self.blocks))

    def effort(self, queries: int, n: int) -> int:
        sweeps = ceil(queries / self.group) * comb(self.blocks, 2)
        return sweeps * (self.width(n) + SET_UP) * (self.group + TANGENTS)


class OutpacedError(Exception):
    """Within this budget, `columns` is the faster engine."""


def hessian_parts(
    tape: Tape, budget: int, by_site: bool, progress: Progress, *, may_yield: bool = False
) -> dict[Site, torch.Tensor]:
    """Hessians (queries, n, n) that sum to the whole. With `may_yield`, it may raise `OutpacedError` instead."""
    queries, n = tape.gradients.shape
    split = _fewest_blocks(tape, budget, by_site)
    effort, least = split.effort(queries, n), Split(queries, 2).effort(queries, n)
    by_columns = max(least, COLUMN * queries * n) if may_yield else inf
    if (slowdown := min(effort, by_columns) / least) >= NOTABLE_SLOWDOWN:
        warnings.warn(
            f"a budget of {budget / 2**30:.3g} GiB makes the exact Hessian about {slowdown:.0f} times slower; "
            f"use --method sketch, or about {Needs(tape, by_site).of(queries, n) / 2**30:.3g} GiB for full speed",
            TfmcertWarning,
            stacklevel=2,
        )
    if by_columns < effort:
        raise OutpacedError
    while True:
        try:
            return _assemble(tape, split, by_site, progress)
        except (RuntimeError, MemoryError) as error:
            if not memory.is_exhausted(error) or split.blocks >= n:
                raise
        split = Split(ceil(split.group / 2), min(n, 2 * split.blocks))


def _assemble(tape: Tape, split: Split, by_site: bool, progress: Progress) -> dict[Site, torch.Tensor]:
    """An entry needs both of its labels' tangents in one sweep, so every pair of blocks gets one."""
    queries, n = tape.gradients.shape
    groups = torch.arange(queries).split(split.group)
    pairs = [torch.cat(pair) for pair in combinations(torch.arange(n).tensor_split(split.blocks), 2)]
    parts: dict[Site, torch.Tensor] = {}
    for index, (group, columns) in enumerate(product(groups, pairs)):
        if columns is pairs[0]:
            tape.differentiate(group.tolist())
            release_freed()
        stage = part(progress, index, len(groups) * len(pairs))
        for site, block in sweep(tape, columns, len(group), by_site, stage).items():
            if site not in parts:
                parts[site] = block.new_zeros(queries, n, n)
            parts[site][group[:, None, None], columns[:, None], columns] = block
    return parts


def _fewest_blocks(tape: Tape, budget: int, by_site: bool) -> Split:
    """The split with the least effort among those that fit."""
    queries, n = tape.gradients.shape
    needs = Needs(tape, by_site)
    groups = {ceil(queries / count) for count in range(1, queries + 1)}
    splits = [Split(group, blocks) for group in groups for blocks in range(2, min(n, MAX_BLOCKS) + 1)]
    for split in sorted(splits, key=lambda each: each.effort(queries, n)):
        if needs.of(split.group, split.width(n)) <= budget:
            return split
    least = needs.of(1, Split(1, MAX_BLOCKS).width(n))
    raise memory.refusal(f"the exact Hessian of {n} labels", least, budget, "--method sketch or fewer rows")
