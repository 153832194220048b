"""Train one miniature on the synthetic prior."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch

from tfmcert.models.adapter import Architecture
from tfmcert.models.random_copy import random_copy
from tfmcert.training.recipes import TABPFN_BORDERS, TABPFN_BUCKET_MEANS, Recipe
from tfmcert_controls.priors import Tasks, draw_class_tasks, draw_tasks

MOMENTUM = 0.9
LEARNING_RATE = 6e-3
WEIGHT_DECAY = 0.02
WARM_UP_STEPS = 50
QUERIES = 48
USUAL_WIDTH, MAX_WIDTH = 20, 90
CELLS_PER_STEP = 15_000
"""Rows times (features + 8), summed over the batch. It keeps the cost of a step even."""


class Muon:
    """Momentum whose update is replaced by the nearest orthogonal matrix, scaled like an Adam step.

    torch's own orthogonalizes in bfloat16, which most CPUs only emulate. This one stays in float32.
    """

    def __init__(self, matrices: Iterable[torch.nn.Parameter]) -> None:
        self._by_shape: dict[torch.Size, list[torch.nn.Parameter]] = defaultdict(list)
        for matrix in matrices:
            self._by_shape[matrix.shape].append(matrix)
        self._momentum = {shape: torch.zeros(len(group), *shape) for shape, group in self._by_shape.items()}

    @torch.no_grad()
    def step(self, learning_rate: float, weight_decay: float) -> None:
        for shape, group in self._by_shape.items():
            gradients = torch.stack([torch.zeros(shape) if m.grad is None else m.grad for m in group])
            momentum = self._momentum[shape].lerp_(gradients, 1 - MOMENTUM)
            updates = _orthogonalize(gradients.lerp_(momentum, MOMENTUM))
            for matrix, update in zip(group, updates, strict=True):
                matrix.mul_(1 - learning_rate * weight_decay)
                matrix.sub_(update, alpha=learning_rate * 0.2 * max(shape) ** 0.5)


def _orthogonalize(matrices: torch.Tensor) -> torch.Tensor:
    """Five quintic Newton-Schulz steps, which bring every singular value near one."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    X = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = X @ X.mT
        X = torch.baddbmm(X, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), X, beta=3.4445)
    return X


def train(
    architecture: Architecture,
    recipe: Recipe,
    seed: int,
    on_step: Callable[[float], None],
    before_step: Callable[[int, torch.nn.Module], None] = lambda *_: None,
) -> torch.nn.Module:
    """Minimize the squared error of the readout, or a classifier's cross-entropy.

    `before_step` receives the number of steps taken and the network, and `on_step` each step's loss.
    """
    network = random_copy(architecture, "miniature", seed, unit_gains=True).train()
    learned = [parameter for parameter in network.parameters() if parameter.requires_grad]
    muon = Muon(parameter for parameter in learned if _is_matrix(parameter))
    adam = torch.optim.Adam([p for p in learned if not _is_matrix(p)], betas=(0.9, 0.98), fused=True)
    with torch.random.fork_rng(devices=[]):
        generator = torch.default_generator.manual_seed(seed)
        with torch.no_grad():
            recipe.initialize(network)
        for step in range(recipe.steps):
            before_step(step, network)
            progress = step / recipe.steps
            turn = recipe.classifier if recipe.classifier and step % 3 == 2 else recipe
            tasks = _curriculum(progress, turn, generator)
            features = _roughened(tasks.features) if turn.rough else tasks.features
            loss = _loss(turn, turn.predict(network, features, tasks.labels), tasks)
            network.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(learned, 1.0, foreach=True)
            rate = LEARNING_RATE * min((step + 1) / WARM_UP_STEPS, 1.0, (1 - progress) / 0.6)
            adam.param_groups[0]["lr"] = rate
            adam.step()
            muon.step(rate, WEIGHT_DECAY)
            on_step(loss.item())
    return network.eval()


def _loss(recipe: Recipe, outputs: torch.Tensor, tasks: Tasks) -> torch.Tensor:
    targets = tasks.targets
    if recipe.buckets:
        # The mass that each bucket gets of a normal distribution around the target, with the task's noise.
        below = torch.special.ndtr((TABPFN_BORDERS[:, None, None] - targets) / (tasks.noise + 0.02))
        surprise = torch.nn.functional.cross_entropy(outputs.mT, below.diff(dim=0).transpose(0, 1))
        return (outputs.softmax(-1) @ TABPFN_BUCKET_MEANS - targets).square().mean() + 0.2 * surprise
    if not recipe.classes:
        return (outputs - targets).square().mean()
    # The packages keep the logits of the classes that occur, and drop the rest.
    return torch.nn.functional.cross_entropy(outputs[..., : targets.shape[-1]].mT, targets.mT)


def _roughened(features: torch.Tensor) -> torch.Tensor:
    """In some tasks half the columns become flags or a few levels, and in some a tenth of the cells go missing."""
    tasks, _, width = features.shape
    coarse = (torch.rand(tasks, 1, 1) < 0.3) & (torch.rand(tasks, 1, width) < 0.5)
    levels = torch.where(torch.rand(tasks, 1, width) < 0.5, features.sign(), features.round())
    missing = (torch.rand(tasks, 1, 1) < 0.2) & (torch.rand(features.shape) < 0.1)
    return torch.where(coarse, levels, features).masked_fill(missing, torch.nan)


def _is_matrix(parameter: torch.Tensor) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) >= 16


def _curriculum(progress: float, recipe: Recipe, generator: torch.Generator) -> Tasks:
    """Start with two features and short contexts, where in-context learning is easiest to discover."""
    difficulty = min(1.0, progress / 0.5)
    length, breadth, surprise = torch.rand(3, generator=generator).tolist()
    context = int(32 + length * (16 + 208 * difficulty))
    widest = 2 + (USUAL_WIDTH - 1) * difficulty**1.5
    width = int((1 + 2 * difficulty) ** (1 - breadth) * widest**breadth + 0.5)
    if progress > 0.3 and surprise < 0.2:
        width = int(USUAL_WIDTH + breadth * (MAX_WIDTH - USUAL_WIDTH))
    tasks = math.ceil(CELLS_PER_STEP / ((context + QUERIES) * (width + 8)))
    if not recipe.classes:
        return draw_tasks(tasks, context, QUERIES, width, generator, gaussian=recipe.gaussian)
    classes = 2 + int((recipe.classes - 1) * float(torch.rand((), generator=generator)) ** 2.5)
    return draw_class_tasks(tasks, context, QUERIES, width, classes, generator)
