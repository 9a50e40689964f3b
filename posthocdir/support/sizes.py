"""How large the support may be beside a model."""

from typing import NamedTuple

from ..models.network import Network

CHEAP_WEIGHTS = 200_000  # before the last layer


class Sizes(NamedTuple):
    coordinates: int = 64  # of each depth
    prototypes: int = 512  # shared equally among the classes, with at least one each
    rank: int = 512  # of a covariance that is more than twice as wide


def sizes_for(network: Network) -> Sizes:
    """Smaller beside a small dense network, whose row costs one multiplication for each weight."""
    if network.task.name == "pixels":  # an image has thousands of sites to measure
        return Sizes(16, 64, 32)
    weights = list(network.model.parameters())
    dense = len(network.input_shape) == 1 and network.float_inputs == [True] and all(w.ndim < 3 for w in weights)
    if dense and sum(w.numel() for w in weights) < CHEAP_WEIGHTS + network.n_classes * network.n_features:
        return Sizes(32, 256 if network.n_classes <= 32 else 512, 32 if network.n_features <= 256 else 256)
    return Sizes(rank=256 if network.n_features > 1024 else 512)
