"""`python -m tfmcert_suites.studies.regressions`: faults planted in the miniature TabICL, put to the gate."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import typer

from tfmcert.gate.judging import gate, results_of
from tfmcert.gate.outcome import GateOutcome
from tfmcert.measure.setting import Setting
from tfmcert.models import registry
from tfmcert.models.adapter import Replay
from tfmcert.models.weights import resolve
from tfmcert.runs.runner import run
from tfmcert.store.baselines import read_baseline
from tfmcert.store.folder import read_run
from tfmcert_suites.studies.markdown import print_header, print_row

MODEL = "tabicl-v2"
Fault = AbstractContextManager[Any]


def _attention(change: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]) -> Fault:
    """As if the package's attention had been edited."""
    from tabicl._model import attention

    class Edited:
        def __getattr__(self, name: str) -> Any:
            return getattr(F, name)

        def scaled_dot_product_attention(self, q: torch.Tensor, k: torch.Tensor, *rest: Any) -> torch.Tensor:
            return F.scaled_dot_product_attention(*change(q, k), *rest)

    return mock.patch.object(attention, "F", Edited())


@contextmanager
def _frozen_scores() -> Iterator[None]:
    """Scores are cached at the observed labels and replayed, so every prediction stays as it was."""

    def freeze(replay: Replay) -> Replay:
        cached: list[tuple[torch.Tensor, torch.Tensor]] = []

        def remember(q: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            cached.append((q.detach(), k.detach()))
            return q, k

        with _attention(remember):
            replay.predict(replay.labels)

        def predict(labels: torch.Tensor) -> torch.Tensor:
            supply = iter(cached)
            with _attention(lambda q, k: next(supply)):
                return replay.predict(labels)

        return replace(replay, predict=predict)

    adapter = registry.BUILT_IN[MODEL]
    original = adapter.replay
    with mock.patch.object(adapter, "replay", lambda *args: freeze(original(*args))):
        yield


def _edited(path: Path, change: Callable[[str, torch.Tensor], torch.Tensor]) -> str:
    checkpoint = torch.load(resolve(MODEL, "miniature").path, weights_only=True)
    checkpoint["state_dict"] = {name: change(name, value) for name, value in checkpoint["state_dict"].items()}
    torch.save(checkpoint, path)
    return str(path)


def outcomes(
    rows: int, queries: int, contexts: int, half_trained: Path | None, data: str = "diabetes"
) -> Iterator[tuple[str, GateOutcome]]:
    generator = torch.Generator().manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        noisy = _edited(folder / "noisy.ckpt", lambda _, w: w * (1 + 0.01 * torch.randn(w.shape, generator=generator)))
        cut = _edited(folder / "cut.ckpt", lambda name, w: w * (name != "col_embedder.y_encoder.weight"))
        rounded = _edited(folder / "bfloat16.ckpt", lambda _, w: w.bfloat16().float())
        plants: dict[str, tuple[str, Fault]] = {
            "nothing": ("miniature", nullcontext()),
            "1% weight noise": (noisy, nullcontext()),
            **({"half-trained checkpoint": (str(half_trained.absolute()), nullcontext())} if half_trained else {}),
            "untrained checkpoint": ("untrained", nullcontext()),
            "first of two label sites cut": (cut, nullcontext()),
            "attention scores frozen": ("miniature", _frozen_scores()),
            "attention softmax 5% hotter": ("miniature", _attention(lambda q, k: (q / 1.05, k))),
            "weights stored in bfloat16": (rounded, nullcontext()),
        }
        setting = Setting(
            model=MODEL, data=data, label=data, weights="miniature", rows=rows, queries=queries, contexts=contexts
        )
        run([setting], folder / "baseline")
        for index, (name, (weights, fault)) in enumerate(plants.items()):
            with fault:
                run([setting.model_copy(update={"weights": weights})], folder / str(index))
            yield name, gate(read_run(folder / str(index)), read_baseline(folder / "baseline"))


def _within_ten_percent(outcome: GateOutcome) -> bool:
    """TabPFN's own release check, at rtol 0.1 and atol 1e-3. On standardized predictions, its strictest form."""
    (setting,) = outcome.settings
    old, new = (
        np.array([result.fingerprint.predictions for result in results_of(records) if result.fingerprint])
        for records in (setting.baseline, setting.records)
    )
    return old.shape == new.shape and np.allclose(new, old, rtol=0.1, atol=1e-3)


def main(
    half_trained: Annotated[Path | None, typer.Option(help="A checkpoint trained for half the steps.")] = None,
    data: str = "kin8nm",
    rows: int = 128,
) -> None:
    operators = "predictions", "sensitivities", "curvature"
    print_header("planted", "gate", *operators, "10% prediction check")
    for name, outcome in outcomes(rows, 4, 1, half_trained, data):
        drift = {check.key.removeprefix("drift."): check.value for check in outcome.settings[0].checks}
        peer = "passes" if _within_ten_percent(outcome) else "fails"
        print_row([name, "passes" if outcome.passed else "fails", *(drift.get(o, "-") for o in operators), peer])


if __name__ == "__main__":
    typer.run(main)
