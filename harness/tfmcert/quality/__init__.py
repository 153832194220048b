"""Whether a new model is better or worse than an old one: a paired, sequential test on many small tasks."""
