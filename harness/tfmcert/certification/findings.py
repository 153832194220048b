"""What both methods start from, and what both hand back."""

from dataclasses import dataclass

from tfmcert.certification.figures import Figures
from tfmcert.certification.pinning import Freed
from tfmcert.derivatives.audit import Audit
from tfmcert.geometry.certificates import Corrections, norm
from tfmcert.geometry.manifold import Array
from tfmcert.geometry.seen import Seen


@dataclass(frozen=True)
class Audited:
    """A map that is finite and repeatable, with the geometry at its labels."""

    audit: Audit
    corrections: Corrections
    free: Freed

    def slope(self, query: int) -> float:
        """Return the norm of the tangent gradient."""
        return norm(self.corrections.space.project(self.audit.gradients[query]))


@dataclass(frozen=True)
class Findings:
    queries: list[Figures]
    products: Array
    """Shape (queries, n, k): each Hessian times the audit's directions."""
    joint: Seen | None
    """This is what was seen of the first query that is joint, if any is."""
    raised: bool
    """It says whether a floor was raised above evidence that failed its test."""
