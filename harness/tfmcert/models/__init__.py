"""One small adapter per package, and the three kinds of weights."""
