"""`python -m tfmcert_suites.studies.regressions`: faults planted in the miniature TabICL, put to the gate."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import typer

from tfmcert.gate.drift import OPERATORS
from tfmcert.gate.judging import gate
from tfmcert.gate.outcome import GateOutcome
from tfmcert.gate.requirements import results_of
from tfmcert.measure.catalogue import averaged
from tfmcert.measure.setting import Setting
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


def _edited(path: Path, change: Callable[[str, torch.Tensor], torch.Tensor]) -> str:
    checkpoint = torch.load(resolve(MODEL, "miniature").path, weights_only=True)
    checkpoint["state_dict"] = {name: change(name, value) for name, value in checkpoint["state_dict"].items()}
    torch.save(checkpoint, path)
    return str(path)


def outcomes(rows: int, queries: int, data: str = "diabetes") -> Iterator[tuple[str, GateOutcome]]:
    generator = torch.Generator().manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        noisy = _edited(folder / "noisy.ckpt", lambda _, w: w * (1 + 0.01 * torch.randn(w.shape, generator=generator)))
        cut = _edited(folder / "cut.ckpt", lambda name, w: w * (name != "col_embedder.y_encoder.weight"))
        rounded = _edited(folder / "bfloat16.ckpt", lambda _, w: w.bfloat16().float())
        plants: dict[str, tuple[str, Fault]] = {
            "nothing": ("miniature", nullcontext()),
            "1% weight noise": (noisy, nullcontext()),
            "untrained checkpoint": ("untrained", nullcontext()),
            "first of two label sites cut": (cut, nullcontext()),
            "attention scores detached": ("miniature", _attention(lambda q, k: (q.detach(), k.detach()))),
            "attention softmax 5% hotter": ("miniature", _attention(lambda q, k: (q / 1.05, k))),
            "weights stored in bfloat16": (rounded, nullcontext()),
        }
        setting = Setting(
            model=MODEL, data=data, label=data, weights="miniature", rows=rows, queries=queries, contexts=1
        )
        run([setting], folder / "baseline")
        for index, (name, (weights, fault)) in enumerate(plants.items()):
            with fault:
                run([setting.model_copy(update={"weights": weights})], folder / str(index))
            yield name, gate(read_run(folder / str(index)), read_baseline(folder / "baseline"))


def main(data: str = "kin8nm", rows: int = 128) -> None:
    """The fair rival is a check of stored predictions at the gate's own tolerance, which is the first column."""
    print_header("planted", "gate", *OPERATORS, "change of X_sep share", "first layer")
    for name, outcome in outcomes(rows, 4, data):
        (setting,) = outcome.settings
        drift = {check.key: check.value for check in setting.checks}
        old, new = (averaged(results_of(side)).get("x_sep_share") for side in (setting.baseline, setting.records))
        status = "passes" if outcome.passed else "fails" if new is not None else "fails: undecided"
        change = "-" if old is None or new is None else new - old
        print_row(
            [name, status, *(drift.get(f"drift.{o}", "-") for o in OPERATORS), change, outcome.first_layer or "-"]
        )


if __name__ == "__main__":
    typer.run(main)
