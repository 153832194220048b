"""What can be measured. A subject says what it is, and hands out a label map, an estimator, or both."""
