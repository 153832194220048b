"""One file for each `Measurement`. A new file here is found by itself."""
