"""The families of contracts. Each has its relations, and a function that crosses them with tables and variants.

A relation's source is quoted in scripts, so it may use only NumPy, pandas, scikit-learn, the standard library and
functions that do likewise. Its docstring states the property.
"""

from tfmcert.contracts.families import equivariance, memory, options, outputs, queries, routes, state, tables, values

FAMILIES = tuple(
    family.contracts for family in (tables, values, queries, routes, memory, state, equivariance, outputs, options)
)
