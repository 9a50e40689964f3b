"""A network's logits on made-up inputs, which tell apart models that share their weights but not their code."""

import math

import torch
from torch import Tensor

from ..models.network import Network
from ..models.probe import FAILURES
from ..tasks.masks import centred

ROWS = 4


@torch.no_grad()
def _logits(network: Network, together: bool = False) -> Tensor | None:
    """A row at a time, since the user's batches may be that small."""
    if network.batching == "opaque":
        return None
    steps = torch.arange(ROWS * math.prod(network.input_shape), device="cpu").view(ROWS, *network.input_shape)
    values = steps * steps % 101
    x = values / 101 if network.float_inputs[0] else values % 2  # 0 and 1 are valid ids in any vocabulary
    try:
        logits = torch.cat([network({"0": part}).logits.cpu() for part in x.split(ROWS if together else 1)])
    except FAILURES:
        return None
    return centred(logits) if logits.isfinite().all() else None


def witness(network: Network) -> Tensor | None:
    """None if the model cannot run on a made-up first input alone, or does not repeat its answer."""
    first, second = _logits(network), _logits(network)
    return first if first is not None and second is not None and torch.allclose(first, second) else None


def check_witness(network: Network, expected: Tensor | None) -> None:
    """Refuse a network that answers most rows otherwise, by more than another device's rounding would explain."""
    if expected is None:
        return
    slack = (0.02 if network.anchor.element_size() >= 4 else 0.2) * expected.abs().max() + 1e-4
    for together in (False, True):  # format 1 ran the rows as one batch, which matters to a few models
        logits = _logits(network, together)
        if (
            logits is not None
            and logits.shape == expected.shape
            and (logits - expected).abs().amax(1).median() <= slack
        ):
            return
    raise ValueError(
        "This is the wrong model: its weights fit, but it computes other logits than the one that was saved. "
        "Pass the same architecture, with the same activations and settings."
    )
