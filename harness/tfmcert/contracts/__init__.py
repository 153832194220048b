"""What an estimator must do as users call it: an estimator in, outcomes out. Nothing here knows a model package."""
