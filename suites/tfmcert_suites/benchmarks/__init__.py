"""`asv` is tracked across commits and package versions; `test_controls` is for pytest-benchmark."""
