"""What a baseline keeps of a contract must not depend on the processor that made it."""

import numpy as np
import pytest

from tfmcert import check_contracts
from tfmcert.models.model import Model


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_no_subsample_of_tabpfn_hangs_on_a_tie(monkeypatch, tmp_path):
    """TabPFN gives the last rows to the classes of largest remainder, and NumPy orders ties by its vector width."""
    partition, margins = np.argpartition, (tmp_path / "margins").open("w", buffering=1)

    def watched(values, kth):
        ordered = np.sort(values)
        print(ordered[kth] - ordered[kth - 1], file=margins)
        return partition(values, kth)

    monkeypatch.setattr(np, "argpartition", watched)
    estimator = Model("tabpfn-v3", "miniature", task="classification").public_estimator()
    with margins:
        assert check_contracts(estimator, only="options/subsampled*").passed
    assert np.loadtxt(tmp_path / "margins").min() > 1e-6
