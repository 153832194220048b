"""Exact tests of label processing from predictions alone. docs/black-box.md has the proofs."""
