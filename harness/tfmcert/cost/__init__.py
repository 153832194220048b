"""Counted cost: floating-point operations and peak tensor bytes, which repeat exactly where times do not."""
