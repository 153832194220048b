"""What passes: thresholds, drift from a baseline, and what differs between the two."""
