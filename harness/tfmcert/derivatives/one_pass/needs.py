"""How much memory a sweep takes, for any number of queries and directions."""

from math import prod

from tfmcert.derivatives.one_pass import rules
from tfmcert.derivatives.one_pass.buffers import SLACK
from tfmcert.derivatives.one_pass.rules import general
from tfmcert.derivatives.one_pass.steps import Step, Tape
from tfmcert.derivatives.one_pass.sweep import with_last_uses
from tfmcert.derivatives.one_pass.tile_threads import tile_elements
from tfmcert.derivatives.threads import thread_count

TILES_IN_A_RULE = 8
"""About how many tiles of temporaries a rule holds on each thread."""


class Needs:
    """Counts are of elements until `of` turns them into bytes."""

    def __init__(self, tape: Tape, by_site: bool) -> None:
        self._like = tape.gradients
        self._threads, self._tile = thread_count(self._like), tile_elements(self._like)
        self._values = sum(step.output.capacity for step in tape.steps if not step.in_place)
        curved = [step for step in tape.steps if step.is_curved]
        self._adjoints = sum(prod(step.output.shape) for step in curved)
        self._parts = len({step.site for step in curved}) if by_site else 1
        # A network repeats its layers, so there are few kinds of step.
        self._kinds = {(step.rule, step.in_place, *_shapes(step)): step for step in tape.steps}
        held: dict[int, int] = {}
        self._tangents = 0
        for step, finished in with_last_uses(tape):
            held[step.output.storage] = step.output.capacity
            self._tangents = max(self._tangents, sum(held.values()) + step.in_place * prod(step.output.shape))
            for storage in finished:
                held.pop(storage, None)

    def of(self, group: int, width: int) -> int:
        """Bytes, with `group` queries and `width` directions in each sweep. Allocators waste as much as buffers do."""
        queries, n = self._like.shape
        recorded = self._values + (group + 1) * self._adjoints
        sums = (self._parts + 1) * queries * n * n + (3 * self._threads + 2 + self._parts) * group * width * width
        scratch = max((self._scratch(step, group, width) for step in self._kinds.values()), default=0)
        return int(SLACK * self._like.element_size() * (recorded + sums + self._tangents * width + scratch))

    def _scratch(self, step: Step, group: int, width: int) -> int:
        """What a rule holds besides its tangents."""
        sizes = [prod(shape) for shape in _shapes(step)]
        tile = min(self._tile, max(sizes) * width)
        # Partial derivatives, indices and weighted adjoints have the size of the values.
        common = (12 + 3 * group * step.is_curved) * max(sizes) + TILES_IN_A_RULE * self._threads * tile
        if step.rule is rules.ATTENTION:
            return common + self._attention_scratch(step, group, width)
        if step.rule.apply is general.apply:
            batched = min(max(sizes) * width, max(general.TILES_AT_ONCE * self._tile, max(sizes)))
            return common + 2 * sum(sizes) * width + TILES_IN_A_RULE * batched
        return common

    def _attention_scratch(self, step: Step, group: int, width: int) -> int:
        *batch, rows, value_features = step.output.shape
        keys, features = step.operands[1].value.shape[-2:]
        features = max(features, value_features)
        heads = min(
            prod(batch), self._threads * rules.attention.heads_together(self._tile, rows, keys, features, width)
        )
        tangents, weights = 4 * (rows + keys) * features * width, 4 * group * rows * keys
        if rules.attention.has_many_rows(rows, features):
            by_query = (rows + 2 * keys) * features * (width + 2 * features)
            return heads * (tangents + weights + group * by_query)
        return heads * (tangents + weights + rows * (2 * keys + group) * width)


def _shapes(step: Step) -> list[tuple[int, ...]]:
    return [place.shape for place in (*step.inputs, step.output)]
