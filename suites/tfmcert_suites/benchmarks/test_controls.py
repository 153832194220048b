"""pytest-benchmark on the geometry and the engines, with control maps. Each checks its answer too."""

from typing import Any

import numpy as np
import pytest


def _control(n: int) -> Any:
    import torch

    from tfmcert_controls import coupled, standardized

    return coupled(standardized(torch.randn(n, generator=torch.Generator().manual_seed(0)))).extended(1.0)


@pytest.mark.parametrize("n", [256, 1024])
def test_certificates(benchmark: Any, n: int) -> None:
    import tfmcert

    control = _control(n)
    assert 0 < benchmark(tfmcert.certificates, control.hessian(), control.labels).x_sep_share < 1


@pytest.mark.parametrize("engine", ["one-pass", "columns"])
def test_hessian(benchmark: Any, engine: Any) -> None:
    import tfmcert

    control = _control(256)
    np.testing.assert_allclose(
        benchmark(tfmcert.hessian, control, control.labels, engine)[0], control.hessian(), atol=1e-12
    )


@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_certify(benchmark: Any, method: Any) -> None:
    import tfmcert

    control = _control(256)
    assert benchmark(tfmcert.certify, control, control.labels, method).verdict == "joint"
