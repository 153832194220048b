"""A network behind min-max scaling, seen as a map of standardized labels like any other."""

from dataclasses import replace

import numpy as np
import torch

from tfmcert.errors import AssumptionError
from tfmcert.geometry.manifold import Array
from tfmcert.models.adapter import Replay

LABEL_TOLERANCE = 1e-5


def behind_min_max(replay: Replay, z: Array) -> Replay:
    """Put the package's scaling inside a replay that works from 0 to 1, given the standardized labels `z`."""
    captured, expected = replay.labels.cpu().double().numpy(), (z - z.min()) / np.ptp(z)
    if captured.shape != z.shape or not np.allclose(captured, expected, rtol=0, atol=LABEL_TOLERANCE):
        raise AssumptionError("its network does not receive the labels in row order, scaled from 0 to 1")

    def predict(labels: torch.Tensor) -> torch.Tensor:
        lowest, span = labels.min(), labels.max() - labels.min()
        return lowest + span * replay.predict((labels - lowest) / span)

    return replace(replay, predict=predict, labels=torch.as_tensor(z).to(replay.labels), logits=None, head=None)
