"""The label manifold and the statistics on it. Arrays in, numbers out, in float64."""
