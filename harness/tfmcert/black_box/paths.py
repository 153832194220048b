"""A candidate's outputs along a line of labels."""

import numpy as np

from tfmcert.black_box import floor, staircases
from tfmcert.black_box.candidate import Candidate
from tfmcert.black_box.nudges import Line
from tfmcert.geometry.manifold import Array


class Path:
    """Each point is fitted when it is first asked for, so one that served to choose the line is not fitted twice."""

    def __init__(self, candidate: Candidate, line: Line) -> None:
        self._candidate, self.line = candidate, line
        self.spread = float(line.starts[0].std())
        self._made: dict[tuple[int, int], Array] = {}

    def at(self, corner: int, copy: int) -> Array:
        if (corner, copy) not in self._made:
            self._made[corner, copy] = self._candidate.fit.afresh(self.line.at(corner, copy))
        return self._made[corner, copy]

    def slope(self, corner: int, copy: int) -> Array:
        """Over the step that ends at this copy. The first starts from the contrast's own fit."""
        start = self.at(corner, copy - 1) if copy > 1 else self._candidate.corners[corner]
        return (self.at(corner, copy) - start) / self.line.step

    def affordable(self, reserve: int = 0) -> int:
        """How many copies can be had, with `reserve` fits left over."""
        count = self._candidate.affordable(len(self._made) - reserve)
        return self._candidate.affordable(sum(copy <= count for _, copy in self._made) - reserve)

    def copies(self, count: int | None = None) -> Array:
        return self._candidate.copies(self.at, count or self.affordable())

    def moves(self, values: Array, first: int) -> Array:
        """How much the contrast changes from point to point. `values` start at the copy numbered `first`."""
        spreads = np.array([self.line.at(0, first + index).std() for index in range(len(values))])
        return staircases.relative_moves(values, spreads, self.line.step / spreads[0])

    @property
    def assumed_floor(self) -> float:
        """For a line too short to meet rounding as coarse as bfloat16, in raw units or in standardized ones."""
        raw = floor.ERRORS * floor.BFLOAT16 * (abs(float(self.line.starts[0].mean())) + self.spread)
        return max(self._candidate.floors.bfloat16, raw)
