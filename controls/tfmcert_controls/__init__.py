"""Label maps whose class is known by construction. Nothing here imports the harness that they test."""

from tfmcert_controls.maps import Control, Extension, affine, behind_min_max, coupled, faint, separable, standardized

__all__ = ["Control", "Extension", "affine", "behind_min_max", "coupled", "faint", "separable", "standardized"]
