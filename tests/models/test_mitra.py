"""Mitra through its own package, with random weights. It is an optional extra, so these tests may be skipped."""

import numpy as np
import pytest

import tfmcert
from tfmcert.certification.validation import validate
from tfmcert.errors import UnavailableError
from tfmcert.models.model import Model
from tfmcert.models.profiles.checking import check_contracts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def mitra():
    try:
        return Model("mitra", "untrained")
    except UnavailableError as error:
        pytest.skip(str(error))


def test_it_certifies_with_its_extremes_pinned_and_validates(mitra, task):
    X, y, X_query = task
    X[3, 1] = np.nan
    g = mitra.label_map(X[:20], y[:20], X_query[:2])
    result = tfmcert.certify(g, g.labels, attention=True)
    assert (result.verdict, result.engine) == ("joint", "one-pass")
    assert set(range(20)) - set(result.rows) == {y[:20].argmin(), y[:20].argmax()}
    assert result.attention.through_scores > 0
    assert validate(g, g.labels).passed
    assert np.isnan(X[3, 1])


def test_its_map_is_the_package_at_other_labels_too(mitra, task):
    X, y, X_query = task
    g, other = mitra.label_map(X, y, X_query), mitra.label_map(X, y**3, X_query)
    expected = mitra.estimator(default=False).fit(X, y**3).predict(X_query)
    np.testing.assert_allclose(other.to_raw(g(other.labels)), expected, atol=1e-4 * np.std(y**3))


def test_its_public_estimator_carries_its_promises(mitra):
    report = check_contracts(mitra.public_estimator(), only="equivariance/label-scale*")
    assert {contract.status for contract in report.contracts} == {"holds"}
    exec(mitra.public_source(), namespace := {})
    assert namespace["make"]().hf_model == str(mitra.checkpoint.path)


def test_its_weights_are_a_folder(mitra):
    with pytest.raises(tfmcert.InputError, match="folder"):
        Model("mitra", mitra.checkpoint.path / "model.safetensors").estimator(default=False)
