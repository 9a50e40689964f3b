"""Dirichlet models that learn from a teacher."""

from ..dirichlet.flow import SimplexFlow
from .dirichlet_head import DirichletHead
from .discount import Discount
from .flow import FlowHead
from .head import EvidenceNetwork, HeadStudent
from .network import ExponentialHead, NetworkStudent
from .support import Support

__all__ = ["HeadStudent", "NetworkStudent"]

SAVED: tuple[type, ...] = (
    DirichletHead,
    Discount,
    EvidenceNetwork,
    ExponentialHead,
    FlowHead,
    HeadStudent,
    NetworkStudent,
    SimplexFlow,
    Support,
)
