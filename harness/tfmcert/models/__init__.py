"""One adapter for each package, and the kinds of weights that it can be given."""
