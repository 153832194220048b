"""What is kept: the folder of a run, and baseline files."""
