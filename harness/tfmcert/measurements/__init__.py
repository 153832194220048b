"""One file per thing measured: a label map or an estimator goes in, and a typed result comes out."""
