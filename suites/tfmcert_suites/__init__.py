"""What is asserted and tracked: the lemmas, the model suites, their grids, and the benchmarks."""
