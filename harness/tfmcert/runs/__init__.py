"""Running a grid's settings into a folder: resuming, and a cluster."""
