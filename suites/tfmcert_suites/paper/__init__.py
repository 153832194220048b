"""Measurements and subjects that only the paper's experiments use. The harness finds them by entry point."""
