"""What a failed comparison prints makes that change pass, and no other."""

import tomllib

import numpy as np
import pytest

from tfmcert.compare.steps import step
from tfmcert.gate.acceptance import as_toml

NAMES = [f"case/{index}" for index in range(400)]
ODD = 'x"\n[[accept]]\n#\\\x00\x7f\u2028é ```'


def accept(old, new):
    return as_toml(step(old, new).outcome)


@pytest.fixture
def at(side, reading):
    """A side of many contracts, whose outputs lie at one place or each at its own."""

    def make(places, grid=""):
        places = np.broadcast_to(places, len(NAMES))
        return side({name: reading(at=float(x)) for name, x in zip(NAMES, places, strict=True)}, grid=grid)

    return make


def test_moved_outputs_pass_once(at):
    text = accept(at(0), at(0.01))
    assert len(text.strip().splitlines()) == 3
    accepted = step(at(0), at(0.01, text))
    assert (accepted.exit_code, accepted.outcome.unused, as_toml(accepted.outcome)) == (0, [], "")
    for old, new in (0, 0.011), (0, 0.005), (0, -0.01), (0.01, 0.02), (0.01, 0.011), (0.01, 0), (0.02, 0.01):
        assert step(at(old), at(new, text)).exit_code == 1, (old, new)
    merged = step(at(0.01), at(0.01, text))
    assert (merged.exit_code, len(merged.outcome.unused)) == (0, 1)


def test_rounding_does_not_undo_an_acceptance_and_one_more_move_does(at):
    generator = np.random.default_rng(0)
    old, new = generator.normal(size=(2, len(NAMES)))
    new[:200] = old[:200] + np.linspace(0, 2e-4, 200)  # Rounding decides whether some of these have moved.
    text = accept(at(old), at(new))
    for index in range(0, len(NAMES), 80):
        there = [one + generator.normal(size=len(NAMES)) * 1e-5 for one in (old, new)]
        assert step(at(there[0]), at(there[1], text)).exit_code == 0
        assert step(at(old), at(new + 0.002 * (np.arange(len(NAMES)) == index), text)).exit_code == 1


@pytest.mark.parametrize("name", ["a", ODD])
@pytest.mark.parametrize("change", [dict(status="refused"), dict(status="broken", size=0.5), None])
def test_a_refusal_a_failure_or_a_removal_passes_and_a_second_does_not(side, reading, name, change):
    def having(*changed, grid=""):
        kept = {other: reading() for other in (name, "b") if other not in changed}
        return side(kept | {other: reading(**change) for other in changed if change}, grid=grid)

    first = "rows = 8" + accept(having(), having(name))
    assert first.isascii()
    assert step(having(), having(name, grid=first)).exit_code == 0
    assert step(having(), having(name, "b", grid=first)).exit_code == 1
    assert step(having(name), having(name, "b", grid=first)).exit_code == 1
    both = first + accept(having(name), having(name, "b", grid=first))
    second = step(having(name), having(name, "b", grid=both))
    assert (second.exit_code, len(tomllib.loads(both)["accept"]), len(second.outcome.unused)) == (0, 2, 1)


def test_an_accepted_failure_may_not_grow(side, reading):
    old, text = side({"a": reading()}), accept(side({"a": reading()}), side({"a": reading("broken", size=0.5)}))
    codes = [step(old, side({"a": reading("broken", size=size)}, grid=text)).exit_code for size in (0.501, 0.6)]
    assert codes == [0, 1]


def test_each_line_stands_alone(side, reading):
    old, changes = side({"a": reading(), "b": reading()}), {"a": reading(at=1), "b": reading("refused")}
    text = "\n".join(line for line in accept(old, side(changes)).splitlines() if not line.startswith("refused"))
    assert [finding.check.name for finding in step(old, side(changes, grid=text)).failures] == ["b"]


def test_a_timed_cost_passes_despite_its_noise_and_only_from_the_same_code(side):
    def judged(seconds, grid="", source="a"):
        old = side(figures={"predict_seconds": 1})
        (record,) = old.run[0].records
        inputs = record.inputs.model_copy(update={"packages": {"p source": source}})
        old.run[0].records[0] = record.model_copy(update={"inputs": inputs})
        return step(
            old, side(figures={"predict_seconds": seconds}, grid=grid), ratios={"m on t": {"predict_seconds": 1.2}}
        )

    text = as_toml(judged(2).outcome)
    assert [found.exit_code for found in (judged(2.2, text), judged(4, text), judged(2, text, "b"))] == [0, 1, 1]


def test_what_was_not_judged_cannot_be_accepted(side, reading):
    assert accept(side({"a": reading()}), side({"a": reading("undecided")})) == ""


@pytest.mark.parametrize("line", ['moved = "*"', 'moved = "0123abcdAAA"', 'move = "0123abcd"'])
def test_an_entry_that_was_not_printed_is_refused(side, line):
    with pytest.raises(ValueError, match="move"):
        side(grid=f"[[accept]]\n{line}")
