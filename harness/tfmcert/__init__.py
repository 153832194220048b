"""Certify how tabular foundation models process their context labels.

Names are imported on first use, so that `import tfmcert` does not load torch.
"""

from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmcert.certification.certify import certify as certify
    from tfmcert.certification.certify import certify_estimator as certify_estimator
    from tfmcert.certification.hessian import hessian as hessian
    from tfmcert.contracts.profile import Profile as Profile
    from tfmcert.errors import InputError as InputError
    from tfmcert.errors import TfmcertError as TfmcertError
    from tfmcert.errors import TfmcertWarning as TfmcertWarning
    from tfmcert.gain.trial import joint_gain as joint_gain
    from tfmcert.geometry.certificates import certificates as certificates
    from tfmcert.models.adapter import Adapter as Adapter
    from tfmcert.models.adapter import Replay as Replay
    from tfmcert.models.adapter import capture_call as capture_call
    from tfmcert.models.model import label_map as label_map
    from tfmcert.models.profiles.checking import check_contracts as check_contracts
    from tfmcert.models.profiles.checking import parametrize_with_contracts as parametrize_with_contracts
    from tfmcert.quality.comparison import compare_quality as compare_quality

_HOMES = {
    "Adapter": "models.adapter",
    "InputError": "errors",
    "Profile": "contracts.profile",
    "Replay": "models.adapter",
    "TfmcertError": "errors",
    "TfmcertWarning": "errors",
    "capture_call": "models.adapter",
    "certificates": "geometry.certificates",
    "certify": "certification.certify",
    "certify_estimator": "certification.certify",
    "check_contracts": "models.profiles.checking",
    "compare_quality": "quality.comparison",
    "hessian": "certification.hessian",
    "joint_gain": "gain.trial",
    "label_map": "models.model",
    "parametrize_with_contracts": "models.profiles.checking",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return metadata.version("tfmcert")
    if name not in _HOMES:
        raise AttributeError(f"module 'tfmcert' has no attribute {name!r}")
    return getattr(import_module(f"tfmcert.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
