"""All the contracts of one estimator: each choice alone, then rows that cover all pairs, and then drawn cases."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

from tfmcert.contracts.bench import Bench
from tfmcert.contracts.case import PAIRS, PLAIN, SEARCH, Case, Outcome
from tfmcert.contracts.findings import Findings, Report
from tfmcert.contracts.known import Known, matches
from tfmcert.contracts.plan import Covering, drawn
from tfmcert.contracts.space import DATA, GROUPS, Space
from tfmcert.contracts.specimen import Specimen
from tfmcert.errors import InputError, TfmcertWarning, unknown
from tfmcert.progress import Progress, between, silent

BATCH = 6
"""Rows are planned a few at a time, since one that fails covers nothing, and its cause is kept out of the next."""
MOST_FAILED_ROWS = 60


class Suite:
    def __init__(
        self,
        specimen: Specimen,
        space: Space,
        known: Sequence[Known] = (),
        shipped: Sequence[Known] = (),
        *,
        timeout: float | None = None,
        keeps_outputs: bool = False,
    ) -> None:
        """The caller's `known` entries warn when they are stale. A user can do nothing about a stale `shipped` one."""
        self.specimen, self.space, self.known, self.shipped = specimen, space, known, shipped
        self.bench = Bench(specimen, space, timeout, keeps_outputs)
        self._findings = Findings(self.bench, (*known, *shipped), bool(specimen.quantiles))
        self.first = space.first_cases()
        # A known cause is tried at once, so that no row has to find it again.
        patterns = (pattern for entry in (*shipped, *known) for pattern in entry.contracts)
        self._alike = [cases for cases in map(space.cases_of, patterns) if cases]
        self.first |= {space.name(cases[0]): cases[0] for cases in self._alike if cases[0] not in self.first.values()}

    def close(self) -> None:
        self.bench.close()

    def selected(self, only: str | Sequence[str] = ()) -> tuple[dict[str, Case], bool]:
        """The cases that some patterns name, and whether the pairs are among them."""
        only = [only] if isinstance(only, str) else list(only or ())
        if not only:
            return {name: case for name, case in self.first.items() if not name.startswith("large/")}, True
        offered = self.first | {self.space.name(case): case for case in self.space.swept(only)}
        chosen = {name: case for name, case in offered.items() if matches(name, only)}
        # A family such as `sizes` also has the cases that another of their choices leads.
        groups = [pattern for pattern in only if pattern in GROUPS]
        chosen |= {
            name: case for name, case in self.first.items() if any(self.space.is_covered(case, g) for g in groups)
        }
        of_pairs = [each for each in only if each.startswith(PAIRS) or matches(f"{PAIRS}/1", [each])]
        for pattern in only:
            if pattern not in of_pairs + groups and not any(matches(name, [pattern]) for name in offered):
                if (case := self.space.parsed(pattern.removeprefix(f"{SEARCH}/"))) is None:
                    raise unknown("contract", pattern, offered)
                chosen[pattern] = case
        return chosen, bool(of_pairs)

    def again(self, earlier: Mapping[str, Sequence[str] | None]) -> dict[str, Case]:
        """Another side's cases, by their choices or else by their names, as far as this side offers them."""
        cases = {name: self.space.parsed(name) if keys is None else frozenset(keys) for name, keys in earlier.items()}
        offered = self.space.choices.keys()
        # A row is no less itself without an option that came later.
        cases |= {name: frozenset(case & offered) for name, case in cases.items() if case and name.startswith(PAIRS)}
        return {name: case for name, case in cases.items() if case is not None and case <= offered}

    def report(
        self,
        cases: Mapping[str, Case],
        pairs: bool = False,
        *,
        earlier_rows: Mapping[str, Sequence[str]] | None = None,
        search: int = 0,
        progress: Progress = silent,
        announce: Callable[[float], None] = lambda seconds: None,
    ) -> Report:
        """`earlier_rows` are another side's, which are run first. `announce` is told how many seconds it will take."""
        if search < 0:
            raise InputError(f"the number of cases to search cannot be {search}")
        bench, named, covered = self.bench, dict(cases), (0, 0)
        for base in sorted({case & {DATA} for case in (*named.values(), *[frozenset[str]()] * (pairs or search > 0))}):
            if bench.is_blocked(base):
                named = {self.space.name(base): base, **named}
        if PLAIN in named and bench.is_blocked(frozenset()):
            pairs, search = False, 0
        # The rows of the pairs take about as long as the cases before them.
        fits = sum(map(self.space.cost, named.values())) * (1.5 if pairs else 0.6)
        announce((bench.seconds or 0) * fits / len(bench.workers))
        crossed = [self.space.closure(key) for key in self._crossed(search > 0)] if pairs or search else []
        bench.run([*named.values(), *crossed], between(progress, 0, 0.45 if pairs else 0.9))
        causes = bench.causes(named.values())
        if pairs:
            rows, covered = self._pairs(earlier_rows or {}, causes, between(progress, 0.45, 0.95))
            named |= rows
        outcomes = (*self._findings.outcomes(named, causes), *(self._search(search) if search else ()))
        progress(1.0)
        fenced = (each for each in bench.judged.values() if each.kind == "fenced" and len(each.case) == 1)
        not_varied = self.space.not_varied | {self.space.argument(each.case): each.detail for each in fenced}
        return Report(outcomes, self.specimen.task, self.specimen.steady, self._stale(pairs), not_varied, covered)

    def _stale(self, is_whole: bool) -> tuple[str, ...]:
        own, shipped = (self._findings.stale(each, self.first, is_whole) for each in (self.known, self.shipped))
        for pattern in own:
            message = f"the known failure {pattern!r} matches no contract that fails; remove it"
            warnings.warn(message, TfmcertWarning, stacklevel=4)
        return *own, *(pattern for pattern, holds in shipped.items() if holds)

    def _crossed(self, with_search: bool = False) -> list[str]:
        return [
            key
            for key, choice in self.space.choices.items()
            if choice.plan == "pairs" or (with_search and choice.plan == "search" and "sizes" in choice.aliases)
        ]

    def _usable(self, with_search: bool = False) -> list[str]:
        """What is refused or broken alone is set aside, since it would hide whatever it met."""
        crossed = self._crossed(with_search)
        failing = {key for key in crossed if self.bench.judged[self.space.closure(key)].status != "holds"}
        return [key for key in crossed if failing.isdisjoint(self.space.closure(key))]

    def _failing(self) -> list[Case]:
        """While the first case of a known pattern fails, its other cases are taken to."""
        failing = [case for case, outcome in self.bench.judged.items() if outcome.kind]
        return failing + [case for first, *others in self._alike if first in failing for case in others]

    def _pairs(
        self, earlier: Mapping[str, Sequence[str]], causes: dict[Case, Case], progress: Progress
    ) -> tuple[dict[str, Case], tuple[int, int]]:
        usable = self.space.case(self._usable())
        covering = Covering(self.space, usable)
        for cause in self._failing():
            covering.forbid(cause)
        # A known pair that holds alone may fail in a row, which would be shrunk anew in every run.
        for pair in (first for first, *_ in self._alike if len(self.space.shown(first)) > 1):
            covering.forbid(pair)
        rows: dict[str, Case] = {}
        waiting, total, failed = list(earlier.items()), covering.left, 0
        while failed < MOST_FAILED_ROWS:
            # An earlier side's rows are already free of that side's causes.
            batch = {name: self._within(keys, usable, covering.causes) for name, keys in waiting[: 2 * BATCH]}
            waiting, last = waiting[2 * BATCH :], max((int(name.rpartition("/")[2]) for name in rows), default=0)
            batch = batch or {f"{PAIRS}/{at}": row for at, row in enumerate(covering.next_rows(BATCH), last + 1)}
            self.bench.run(batch.values())
            causes |= self.bench.causes(batch.values(), list(causes.values()))
            for row in batch.values():
                if causes.get(row, row) != row:
                    covering.forbid(causes[row])
                    failed += 1
                else:
                    covering.cover(row, is_judged=self.bench.judged[row].status == "holds")
            rows |= batch
            progress((covering.covered / (total or 1)) ** 4)  # The first rows cover most of the pairs.
            if not batch or any(self.bench.judged[row].kind == "lost" for row in batch.values()):
                break
        return rows, (covering.covered, covering.covered + covering.left)

    def _within(self, keys: Sequence[str], usable: Case, causes: Iterable[Case]) -> Case:
        """An earlier side's row, less what this side has set aside, which has a finding of its own."""
        row = frozenset(key for key in keys if key in usable and self.space.closure(key) <= set(keys))
        for cause in sorted(causes, key=sorted):
            row = self.space.without(row, [max(cause)]) if cause and cause <= row else row
        return row

    def _search(self, examples: int) -> list[Outcome]:
        """For the faults that need three choices, or a size that the plan does not have."""
        rows = drawn(self.space, self._usable(with_search=True), self._failing(), examples)
        self.bench.run(rows)
        sizes = [self.space.closure(key) for key in self._crossed(True) if key not in self._crossed()]
        causes = self.bench.causes([*sizes, *rows]).values()
        failing = {case: case for case in causes if self.bench.judged[case].status in ("broken", "undecided")}
        outcomes = list(self._findings.outcomes({f"{SEARCH}/{self.space.name(c)}": c for c in failing}, failing))
        return outcomes or [Outcome(SEARCH, "holds", detail=f"no failure among {len(rows)} drawn cases")]
