"""The permutation statistics, which need only gradients."""

from dataclasses import asdict

from tfmcert.certification.permutations import permutation_statistics
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement

FIRST_ORDER = Measurement(
    name="first-order",
    meaning="How the gradient changes when the labels are permuted.",
    methods=(*DERIVATIVES, "none"),
    figures=(Figure("delta_perm", "Δperm, naive"), Figure("delta_perm_perp", "Δperm⊥"), Figure("ls", "LS")),
    run=lambda case: asdict(permutation_statistics(case.g, case.y, seed=case.setting.seed)),
)
