"""Untrained copies of an architecture, by the recipe of the paper's appendix C.3."""

import torch

from tfmcert.models.adapter import Architecture, Size


@torch.no_grad()
def random_copy(architecture: Architecture, size: Size, seed: int, *, unit_gains: bool) -> torch.nn.Module:
    """Call every module's reset method, and draw whatever none of them reaches from N(0, 0.02^2).

    That shrinks the normalization gains that have no reset method; `unit_gains` leaves them at one.
    """
    kept = architecture.constants + (architecture.gains if unit_gains else ())
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = architecture.build(size)
        redrawn = [parameter for name, parameter in network.named_parameters() if not name.endswith(kept)]
        for parameter in redrawn:
            parameter.fill_(torch.nan)  # whatever is still NaN afterwards was not reached
        for module in network.modules():
            # torch's own attention layer spells its method with an underscore.
            if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
                reset()
        for parameter in redrawn:
            if parameter.isnan().any():
                parameter.normal_(0.0, 0.02)
    return network
