"""Label maps whose class is known by construction. Nothing here imports the harness that they test."""

from tfmcert_controls.maps import Control, Extension, affine, coupled, separable, standardized

__all__ = ["Control", "Extension", "affine", "coupled", "separable", "standardized"]
