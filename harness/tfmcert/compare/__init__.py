"""Other releases of a model: building them apart from the user's environment, comparing them, and bisecting."""
