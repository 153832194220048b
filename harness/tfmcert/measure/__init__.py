"""Subjects, the declared measurements and figures, and the one function that measures a setting."""
