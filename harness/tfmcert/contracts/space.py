"""All the choices that one estimator offers, the cases that they make, and the names of those."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations, islice, product
from math import prod
from typing import get_args

from tfmcert.contracts.case import PLAIN, RELATIONS, Case, Choice, Stage, Variant
from tfmcert.contracts.forms import FORMS
from tfmcert.contracts.inspections import inspections_of
from tfmcert.contracts.learning import learning_of
from tfmcert.contracts.network import network_of
from tfmcert.contracts.options import option, options_of
from tfmcert.contracts.profile import variants
from tfmcert.contracts.refusals import PROBES
from tfmcert.contracts.relations import relations_of
from tfmcert.contracts.specimen import Specimen
from tfmcert.contracts.tables import LARGE, SIZES, TRAITS, kinds_in, sized
from tfmcert.contracts.upgrade import Saved, upgrades

DATA = "data/own-table"
_STAGES = get_args(Stage)
_LEADING = ("own", "inspect", "ask", "after", "before", "start", "edit", "route", "form", "option", "trait")
"""A case is named for its choice of the first of these stages."""
GROUPS = ("routes", "presets", "options", "sizes")
"""A name may begin with one of these, whichever choice leads its case."""
_AT_SIZE = ("global-seed", "alone", "shuffled-index", "missing")
_WHEN_LONG = ("learns", "context-order")


class Space:
    def __init__(self, specimen: Specimen, saved: Saved | None = None, table_digest: str = "") -> None:
        profile, self.table_digest = specimen.profile, table_digest
        options, self.not_varied = options_of(specimen)
        declared = [*(sized(*each) for each in (variants(profile.sizes) or LARGE).items()), *SIZES, *TRAITS, *options]
        declared += [*FORMS, *relations_of(specimen), *inspections_of(specimen), *learning_of(specimen)]
        declared += [*network_of(specimen), *profile.contracts, *upgrades(specimen, saved or {})]
        for name, variant in variants(profile.large).items():
            declared.append(replace(option("large", name, variant, "declared"), plan="search"))
        has_more = specimen.has("predict_proba") or specimen.quantiles or specimen.takes("return_std")
        if has_more:
            declared.append(Choice("tables", "every-output", "trait", tags=("any-table",), cost=2, most_rows=5))
        if specimen.own_table:
            declared.append(
                Choice("data", "own-table", "trait", needs=kinds_in(specimen.own_table), plan="search", cost=8)
            )
        self.choices: dict[str, Choice] = {}
        declared = [choice for choice in declared if choice.task in (None, specimen.task)]
        names = {name for choice in declared for name in (choice.name, choice.key)}
        for choice in sorted(declared, key=lambda choice: _STAGES.index(choice.stage)):
            if names.issuperset(choice.implies):
                self.choices.setdefault(choice.key, choice)
        self._promise(specimen)
        self._rank = {key: rank for rank, key in enumerate(self.choices)}
        self.closure = cache(self._closure)
        cases = {**profile.cases, **{f"large/{name}": ["global-seed", f"large/{name}"] for name in profile.large}}
        self.pinned = {name: case for name, parts in cases.items() if (case := self._of_names(parts))}

    def _promise(self, specimen: Specimen) -> None:
        """A promise is made under the options that come with it, and under no other unless the profile says so."""
        profile = specimen.profile
        self.unpromised = {key for key, c in self.choices.items() if c.promise and c.promise not in profile.promises}
        options = [choice for choice in self.choices.values() if choice.stage == "option"]
        for key, choice in list(self.choices.items()):
            if not (promise := choice.promise) or key in self.unpromised:
                continue
            if (variant := profile.promised(promise)) != Variant():
                under = replace(option("options", f"for-{promise}", variant, "declared"), plan="search")
                self.choices.setdefault(under.key, under)
                choice = replace(choice, implies=(*choice.implies, under.key))
            if choice.stage != "form" and "any-option" not in choice.tags:
                patterns = profile.exceptions.get(promise, ["*"])
                excepted = (each.name for each in options if any(fnmatch.fnmatchcase(each.name, p) for p in patterns))
                choice = replace(choice, excludes=(*choice.excludes, *excepted, *patterns))
            self.choices[key] = choice

    def find(self, name: str, family: str = "") -> Choice | None:
        """By key, by name or by alias. Of several, one of `family` is preferred, and then the earliest."""
        named = [each for each in self.choices.values() if name in {each.key, each.name, *each.aliases} - {"sizes"}]
        return next((each for each in named if each.family == family), named[0] if named else None)

    def _closure(self, key: str) -> Case:
        implied = (self.find(name) for name in self.choices[key].implies)
        return frozenset({key}).union(*(self.closure(each.key) for each in implied if each))

    def case(self, keys: Iterable[str]) -> Case:
        return frozenset().union(*map(self.closure, keys))

    def _of_names(self, names: Sequence[str]) -> Case | None:
        found = [self.find(name) for name in names]
        return self.case(each.key for each in found if each) if all(found) else None

    def without(self, case: Case, keys: Iterable[str]) -> Case:
        """Those that imply a key go with it."""
        gone = set(keys)
        return frozenset(key for key in case if gone.isdisjoint(self.closure(key)))

    def ordered(self, case: Iterable[str]) -> list[Choice]:
        return [self.choices[key] for key in sorted(case, key=self._rank.__getitem__)]

    def is_possible(self, case: Case) -> bool:
        choices = self.ordered(case)
        clashing = ((a, b) for index, a in enumerate(choices) for b in choices[:index] if a.clashes(b))
        return all(b.key in self.closure(a.key) or a.key in self.closure(b.key) for a, b in clashing)

    def cost(self, case: Case) -> float:
        """Roughly, in fits of the plain table."""
        choices = [self.choices[key] for key in sorted(case)]
        has_two_sides = any(choice.stage not in ("trait", "option") for choice in choices)
        return prod(choice.slowdown for choice in choices) * (1 + has_two_sides + sum(each.fits for each in choices))

    def shown(self, case: Case) -> list[Choice]:
        """The choices that no other implies, the leading one first."""
        implied = {other for key in case for other in self.closure(key) - {key}}
        shown = self.ordered(case - implied)
        lead = min(shown, key=lambda each: (each.key != DATA, _LEADING.index(each.stage)), default=None)
        return sorted(shown, key=lambda each: each is not lead)

    def lead(self, case: Case) -> Choice | None:
        return next((each for each in self.shown(case) if each.key != DATA), None)

    def argument(self, case: Case) -> str:
        """The one that a case of a single option varies."""
        return self.ordered(case)[0].name.partition("=")[0]

    def name(self, case: Case) -> str:
        if pinned := next((name for name, other in self.pinned.items() if other == case), None):
            return pinned
        shown = self.shown(case)
        if not shown:
            return PLAIN
        words = [shown[0].family, *(each.name for each in shown if each.key != DATA)]
        return "/".join(words + ["plain"] * (len(shown) == 1 and (shown[0].general or shown[0].key == DATA)))

    def parsed(self, name: str) -> Case | None:
        """The case whose choices a name lists after its family, in any order."""
        if name in self.pinned:
            return self.pinned[name]
        family, *words = name.split("/")
        keys = [DATA] if family == "data" and DATA in self.choices else []
        while words:
            # The longest run of words that names a choice, as `beside/missing` does before `missing`.
            runs = ((self.find("/".join(words[:end]), family * (not keys)), end) for end in range(len(words), 0, -1))
            found, end = next(((choice, end) for choice, end in runs if choice), (None, 1))
            if not found and words[0] != "plain":
                return None
            keys, words = [*keys, found.key] if found else keys, words[end:]
        case = self.case(keys)
        return case if "/" in name and family in self._families(case) and self.is_possible(case) else None

    def _families(self, case: Case) -> set[str]:
        groups = {group for each in self.ordered(case) for group in (each.family, *each.aliases) if group in GROUPS}
        return groups | {self.name(case).partition("/")[0]}

    def is_covered(self, case: Case, pattern: str) -> bool:
        """Whether each part of a known failure's pattern is found among the case's words, in any order."""
        first, *rest = pattern.split("/")
        words = {word for each in self.ordered(case) for word in each.words} | set(self.name(case).split("/")[1:])
        has_family = any(fnmatch.fnmatchcase(family, first) for family in self._families(case))
        return has_family and all(any(fnmatch.fnmatchcase(word, part) for word in words) for part in rest)

    def cases_of(self, pattern: str) -> list[Case]:
        """The smallest cases that a known failure's pattern stands for. With a bare `*` there are too many to list."""
        if case := self.parsed(pattern):
            return [case]
        parts = pattern.split("/")[1:]
        if len(parts) < 2 or "*" in parts:
            return []
        crossed = [choice for choice in self.choices.values() if choice.plan == "pairs"]
        each_part = ([choice.key for choice in crossed if fnmatch.filter(choice.words, part)] for part in parts)
        cases = dict.fromkeys(map(self.case, islice(product(*each_part), 200)))
        return [case for case in cases if self.is_possible(case) and self.is_covered(case, pattern)]

    def first_cases(self) -> dict[str, Case]:
        """Each choice alone, the relations that need a second one with each that they take, and the pinned cases."""
        choices = list(self.choices.values())
        cases = [frozenset(), *(self.closure(each.key) for each in choices if each.plan in ("pairs", "alone"))]
        for relation in (each for each in choices if each.plan == "each"):
            taken = [other for other in choices if relation.heeds(other) and other.plan != "search"]
            # Values that are not crossed are too like the others to be worth a fit, and routes change nothing.
            taken = [each for each in taken if "signal" not in relation.slots or _is_a_plain_option(each)]
            cases += [self.closure(relation.key)] * relation.general
            cases += [
                self.case([relation.key, other.key]) for other in taken if other.stage not in ("form", *RELATIONS)
            ]
        # Rows of large tables are few, so what needs a large table to go wrong is tried on each of them.
        for size in (each for each in choices if "sizes" in each.aliases and each.plan == "pairs" and each.cost >= 8):
            relations = (self.find(name) for name in (*_AT_SIZE, *_WHEN_LONG * ("more-rows" in size.tags)))
            cases += [self.case([size.key, each.key]) for each in relations if each]
        # So are those of a relative, which reads its table in its own way.
        for relative in (each for each in choices if each.variant.build):
            cases += [self.case([relative.key, key]) for key in PROBES.values() if key in self.choices]
        # In a row, a third way of saving time or memory could switch off what two others get wrong together.
        savings = [
            each.key for each in choices if "saving" in each.tags and each.plan == "pairs" and not each.dominates
        ]
        cases += map(self.case, combinations(savings, 2))
        caches = [
            each.key for each in choices if "saving" in each.tags and each.plan == "pairs" and "cache" in each.key
        ]
        outputs = [each.key for each in choices if each.name == "every-output"]
        cases += map(self.case, product(["queries/chunk-edges"], [*caches, *outputs, "values/frame"]))
        # Degenerate tables take shortcuts, which the defaults and the caches have to know of too.
        presets = [each.key for each in choices if each.family == "presets"]
        degenerate = [
            each.key for each in choices if each.dominates and each.stage == "trait" and not each.variant.size
        ]
        cases += map(self.case, product([*presets, *caches], degenerate))
        cases += map(self.case, product(presets, ["values/float16", *outputs]))
        # A table that is too odd for the rows still meets the two relations that most often fail.
        odd = [each.key for each in choices if each.stage == "trait" and each.plan == "alone"]
        cases += [self.case([key, "queries/alone", "memory/untouched"]) for key in odd]
        # Methods often have a shortcut of their own for one member, which a row's other options could avoid.
        methods = [each for each in choices if (each.family, each.stage, each.plan) == ("outputs", "inspect", "pairs")]
        cases += [self.case([one.key, each.key]) for one in choices if "one-member" in one.tags for each in methods]
        if DATA in self.choices:
            cases += [self.closure(DATA), *(self.case([DATA, each.key]) for each in choices if _takes_any_table(each))]
        return {self.name(case): case for case in cases if self.is_possible(case)} | self.pinned

    def swept(self, patterns: Sequence[str]) -> Iterator[Case]:
        """A relation that a pattern names without a wildcard is tried with each trait."""
        literal = [pattern for pattern in patterns if not re.search(r"[*?[]", pattern)]
        traits = [c for c in self.choices.values() if c.stage == "trait" and c.plan == "pairs" and c.cost < 8]
        for choice in self.choices.values():
            is_named = choice.key in literal or (choice.family in literal and choice.stage in RELATIONS)
            if choice.general and choice.plan == "pairs" and is_named:
                cases = (self.case([choice.key, trait.key]) for trait in traits if choice.heeds(trait))
                yield from filter(self.is_possible, cases)


def _is_a_plain_option(choice: Choice) -> bool:
    return choice.stage == "option" and choice.plan == "pairs" and not (choice.variant.build or choice.variant.table)


def _takes_any_table(choice: Choice) -> bool:
    is_general = "any-table" in choice.tags or choice.stage == "route" or choice.name == "default"
    needs_its_own = choice.variant.table or choice.variant.size or "small-batches" in choice.tags
    return is_general and choice.plan == "pairs" and not needs_its_own
