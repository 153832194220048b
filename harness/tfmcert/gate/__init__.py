"""What passes. `diff` decides it for one setting, and `judging` for a whole run."""
