"""Train one of the controlled transformers on the Gaussian-process task (the paper's appendix C.5)."""

from collections.abc import Iterator

import torch

from tfmcert_controls.gaussian_process import Noise, draw_gp_tasks
from tfmcert_controls.wirings import WIRINGS

BATCH, QUERIES = 16, 16
LEARNING_RATE, WARM_UP = 2e-3, 0.025


def train_controlled(
    wiring: str, noise: Noise, rows: int, steps: int, seed: int
) -> Iterator[tuple[int, torch.nn.Module]]:
    """Yields the network before the first Adam step and after each one. The rate warms up, then falls to zero.

    One seed gives every wiring the same tasks.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = WIRINGS[wiring]()
    generator, adam = torch.Generator().manual_seed(seed), torch.optim.Adam(network.parameters(), fused=True)
    yield 0, network
    for step in range(steps):
        tasks = draw_gp_tasks(BATCH, rows, QUERIES, noise, generator)
        adam.zero_grad()
        (network(tasks.features, tasks.labels) - tasks.targets).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        adam.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / (WARM_UP * steps), 1 - step / steps)
        adam.step()
        yield step + 1, network
