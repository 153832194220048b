"""Grid files, records, the runner and the gate."""
