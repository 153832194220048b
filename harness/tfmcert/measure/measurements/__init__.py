"""The built-in measurements. A new file here is found by itself."""
