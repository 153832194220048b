"""Torch has two interfaces for TF32, and a caller and a model may each use either."""

from itertools import product

import pytest
import torch

from tfmcert.derivatives.evaluation import strict_arithmetic
from tfmcert.derivatives.tf32 import set_tf32_switches, tf32_switches

backends = torch.backends
WAYS = {
    "default": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "highest": lambda: torch.set_float32_matmul_precision("highest"),
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "no TF32 in cuDNN": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "all backends": lambda: setattr(backends, "fp32_precision", "tf32"),
    "CUDA": lambda: setattr(backends.cudnn, "fp32_precision", "tf32"),
    "CUDA's products": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "oneDNN's products": lambda: setattr(backends.mkldnn.matmul, "fp32_precision", "bf16"),
    "oneDNN's convolutions": lambda: setattr(backends.mkldnn.conv, "fp32_precision", "bf16"),
}


@pytest.fixture(autouse=True)
def defaults():
    before = tf32_switches()
    yield before
    set_tf32_switches(before)


def as_torch_reports():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "raises"

    owners = backends, backends.cudnn, backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul
    older = (
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    )
    return [owner.fp32_precision for owner in (*owners, backends.mkldnn.conv)], [read(getter) for getter in older]


@pytest.mark.parametrize("first", WAYS)
def test_a_model_reads_full_precision_by_either_interface_and_the_caller_gets_its_own_back(first, defaults):
    for second, model in product(WAYS, WAYS):
        set_tf32_switches(defaults)
        WAYS[first](), WAYS[second]()
        before = as_torch_reports()
        with strict_arithmetic():
            assert torch.get_float32_matmul_precision() == "highest"
            assert not backends.cuda.matmul.allow_tf32
            for owner in (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv):
                assert owner.fp32_precision in ("none", "ieee")
            WAYS[model]()
        assert as_torch_reports() == before, (second, model)


def test_what_was_inherited_still_follows_its_backend():
    backends.fp32_precision = "tf32"
    with strict_arithmetic():
        pass
    backends.fp32_precision = "none"
    assert backends.cuda.matmul.fp32_precision == backends.mkldnn.matmul.fp32_precision == "none"


def test_once_cuda_has_started_cudnn_gives_up_tf32_too(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with strict_arithmetic():
        assert not backends.cudnn.allow_tf32
        assert backends.cudnn.conv.fp32_precision in ("none", "ieee")
    assert backends.cudnn.allow_tf32
