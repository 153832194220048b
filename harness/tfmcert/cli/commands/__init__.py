"""One file for each command, which holds a function of the same name."""
