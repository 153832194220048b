"""What to measure: grid files, and the settings that they expand to."""
