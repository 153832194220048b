"""Rows that cover all pairs of choices, and the smallest case that still fails as a row did.

No library was found that starts from the rows of an earlier run, keeps out the causes that were found meanwhile, and
holds a slow choice to a few rows. The greedy construction is that of Cohen et al. (1997), "The AETG system".
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from tfmcert.contracts.case import RELATIONS, Case, Choice
from tfmcert.contracts.space import Space

MOST_COST, FITS_WHEN_SLOW = 16, 8
"""A row's cost in plain fits, or in fits of its slow choice. Costs multiply, and one row could outlast the rest."""
THRIFT = 0.15
"""At 0 the rows take a sixth longer on TabICL, and above this there are only more of them."""
LEAST_FITS = 3
"""Those of any row: the expected side, the other side, and one for the leeway."""
_REPEATABLE: dict[str, Any] = dict(database=None, derandomize=True, deadline=None)


def _is_heavy(choice: Choice) -> bool:
    """No two of these share a row."""
    return choice.dominates or "large" in choice.tags or (choice.cost >= 4 and choice.stage == "option")


class Covering:
    """The pairs among some choices that are still wanted, as a symmetric matrix of shape (choices, choices)."""

    def __init__(self, space: Space, keys: Iterable[str]) -> None:
        self.space, self.choices = space, space.ordered(keys)
        self.keys = [choice.key for choice in self.choices]
        self.implied = np.array([[other in space.closure(key) for other in self.keys] for key in self.keys], dtype=bool)
        clash = np.array([[a.clashes(b) for b in self.choices] for a in self.choices]) & ~self.implied & ~self.implied.T
        self.clash = self.implied @ clash @ self.implied.T
        self.gives_way = np.tril(clash)
        self.heeds = np.array([[a is b or a.heeds(b) for b in self.choices] for a in self.choices])
        self.is_signal = np.array(["signal" in choice.slots for choice in self.choices])
        self.heavy = self.implied @ np.array([_is_heavy(choice) for choice in self.choices])
        self.rationed = self.implied @ np.array([choice.most_rows is not None for choice in self.choices]) | self.heavy
        self.slowdown, self.fits = np.array([(choice.slowdown, choice.fits) for choice in self.choices]).T
        self.dominant = self.implied @ np.array([choice.dominates for choice in self.choices])
        never_planned = self.clash | self.implied | self.implied.T | np.outer(self.heavy, self.heavy)
        self.wanted = self.heeds & self.heeds.T & ~never_planned
        self.causes: list[Case] = []
        self.covered, self.given_up, self.rows = 0, 0, Counter[str]()

    @property
    def left(self) -> int:
        return int(self.wanted.sum()) // 2 + self.given_up

    def _members(self, case: Case) -> np.ndarray:
        return np.array([key in case for key in self.keys])

    def _case(self, members: np.ndarray) -> Case:
        return frozenset(compress(self.keys, members))

    def _counted(self, members: np.ndarray) -> np.ndarray:
        """Those whose pairs a row covers. A row that only asks whether a signal is learned judges nothing else."""
        alone = members & self.is_signal & self.heeds[:, members].all(axis=1)
        return next((each for each in (alone, members & self.dominant) if each.any()), members)

    def _pairs(self, members: np.ndarray) -> np.ndarray:
        pairs = np.outer(members, self._counted(members))
        return pairs | pairs.T

    def cover(self, row: Case, is_judged: bool = True) -> None:
        """The pairs of a row that could not be judged are not tried again, and do not count as covered."""
        pairs = self._pairs(self._members(row)) & self.wanted
        self.covered += int(pairs.sum()) // 2 * is_judged
        self.given_up += int(pairs.sum()) // 2 * (not is_judged)
        self.wanted &= ~pairs
        self.rows.update(row)

    def forbid(self, cause: Case) -> None:
        """No later row holds it, and the pairs that cannot do without it are given up."""
        self.causes.append(cause)
        if cause <= set(self.keys):
            has = self.implied[:, self._members(cause)]
            self.wanted &= ~(has[:, None] | has[None]).all(axis=2)

    def next_rows(self, count: int) -> list[Case]:
        """Up to so many further rows, planned as if they will all hold."""
        wanted, used, rows = self.wanted.copy(), self.rows.copy(), list[Case]()
        slots = Counter(slot for choice in self.choices for slot in choice.slots)
        is_switch = np.array([all(slots[slot] <= 2 for slot in choice.slots) for choice in self.choices])
        while True:
            for index, choice in enumerate(self.choices):
                if choice.most_rows is not None and used[choice.key] >= choice.most_rows:
                    spent = self.implied[:, index]
                    wanted[spent] = wanted[:, spent] = False
            if len(rows) == count or not wanted.any():
                return rows
            # Switches that were always on together could hide one another, so each row leaves some of them off.
            turn = len(rows) + sum(self.rows.values())
            is_off = is_switch & np.array([zlib.crc32(f"{turn * 7919} {key}".encode()) % 3 == 0 for key in self.keys])
            members = self._row(wanted, is_off)
            wanted &= ~self._pairs(members)
            rows.append(self._case(members))
            used.update(rows[-1])

    def _row(self, wanted: np.ndarray, is_off: np.ndarray) -> np.ndarray:
        """Start from a wanted pair, and add whichever choice is worth the most until none is worth its time.

        A choice that covers g more pairs, and makes a row of p pairs slower by the share r, is worth g - THRIFT p r.
        """
        counts = wanted.sum(axis=1)
        first, partners, is_free = self._start(wanted, is_off)
        members = self.implied[first] | self.implied[np.argmax(partners * (1 + counts) / self.slowdown**2)]
        budget = max(MOST_COST, FITS_WHEN_SLOW * self.slowdown[first])
        while True:
            is_free &= ~members & ~self.clash[members].any(axis=0)
            counted, added = self._counted(members), self.implied & ~members
            # A rationed choice has few rows, so its own pairs come before all others.
            gains = wanted[counted].sum(axis=0) + len(counts) * (wanted[first] & self.rationed[first])
            more_fits = added @ self.fits / (LEAST_FITS + self.fits[members].sum())
            slower = np.exp(added @ np.log(self.slowdown)) * (1 + more_fits) - 1
            # It also meets the levels of each slot in the order of their declaration, which has the plainest first.
            may_join = is_free & ~(self.gives_way @ (is_free & wanted[first] & self.rationed[first]))
            worth = (may_join * (gains - THRIFT * wanted[np.ix_(counted, members)].sum() / 2 * slower)).round(6)
            if worth.max() <= 0:
                return members
            best = int(np.argmax((worth > 0) * (worth + counts / (counts.max() + 1))))
            is_free[best] = False
            row = self._case(members | self.implied[best])
            if self.space.cost(row) <= budget and not any(cause <= row for cause in self.causes):
                members = members | self.implied[best]

    def _start(self, wanted: np.ndarray, is_off: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
        """The choice that leads the next row, those of which one must join it, and those that may."""
        is_common = ~self.rationed & ~self.is_signal
        if (counts := (wanted & is_common).sum(axis=1) * ~self.rationed).any():
            first = int(np.argmax(counts))
            # A signal has a table of its own, so it shares no fit with a row's traits and relations.
            is_free = is_common & (self.heeds[first] if self.is_signal[first] else ~is_off)
            return first, wanted[first] & is_common, is_free
        # The rationed choices come last, when the causes of failures are known and can be kept out of their rows.
        counts = wanted.sum(axis=1) * self.rationed
        first = int(np.argmax(counts + len(counts) * (self.heavy & (counts > 0))))
        # A heavy one would use up the few rows of another, and a large table meets further fits in cases of its own.
        is_free = ~(self.rationed if self.heavy[first] else self.heavy)
        is_free &= (self.fits < 0.5) | ("large" not in self.choices[first].tags)
        return first, partners if (partners := wanted[first] & is_free).any() else wanted[first], is_free


def drawn(space: Space, keys: Iterable[str], causes: Sequence[Case], examples: int) -> list[Case]:
    """Rows that Hypothesis draws, the same in every run, none of which holds a cause that is already known."""
    from hypothesis import HealthCheck, Phase, given, settings, strategies

    rows: dict[Case, None] = {}
    light = [key for key in keys if space.choices[key].cost < 8]

    @settings(
        max_examples=examples + 1, phases=[Phase.generate], **_REPEATABLE, suppress_health_check=list(HealthCheck)
    )
    @given(strategies.permutations(light), strategies.integers(8, 40))
    def draw(order: list[str], count: int) -> None:
        row: Case = frozenset()
        for key in order[:count]:
            more = row | space.closure(key)
            row = more if space.is_possible(more) and not any(cause <= more for cause in causes) else row
        rows[row] = None

    draw()
    return list(rows)[-examples:]  # Its first draw is always the simplest.


def shrunk(space: Space, case: Case, fails_alike: Callable[[Case], bool]) -> Case:
    """Leave out ever smaller groups of choices, for as long as it fails in the same way."""
    # The slow choices go first, since every later step is the cheaper for it.
    for is_slow in (lambda each: each.cost >= 6, lambda each: each.stage in RELATIONS, lambda each: each.cost > 1):
        less = space.without(case, (choice.key for choice in space.ordered(case) if is_slow(choice)))
        case = less if less != case and fails_alike(less) else case
    size = max(1, len(case) // 2)
    while True:
        keys: Sequence[str] = [choice.key for choice in reversed(space.ordered(case))]
        before = case
        for start in range(0, len(keys), size):
            less = space.without(case, keys[start : start + size])
            case = less if less != case and fails_alike(less) else case
        if size == 1 and case == before:
            return case
        size = max(1, min(size // 2, len(case) // 2))
