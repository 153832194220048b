"""Gradients and Hessian products in bounded memory, for any label map.

`recording` writes down the map's label-dependent calls as a straight-line program. `planning` cuts it into blocks where
few values cross, which in a transformer is between layers, and splits feed-forward layers by rows where that is not
enough. `passes` keeps only the values that cross, and builds one block's graph at a time.
"""
