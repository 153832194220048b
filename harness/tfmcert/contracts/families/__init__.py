"""The families of contracts. Each has its relations, and a function that crosses them with tables and variants.

A relation's source is quoted in scripts, so it may use only NumPy, SciPy, pandas, scikit-learn, the standard library
and functions that do likewise. Its docstring states the property. Baselines keep a contract's outputs under its name,
so another table or another output makes a new contract.
"""

from importlib import import_module

MODULES = "tables values queries routes refits memory state equivariance outputs learning options sizes"
FAMILIES = tuple(import_module(f"{__name__}.{name}").contracts for name in MODULES.split())
