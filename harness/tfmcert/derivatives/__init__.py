"""Gradients, Hessian products and Hessians of any label map. Nothing here knows a model package."""
