"""Dirichlet models that learn from a teacher."""

from .. import ood
from .adaptive_temperature import AdaptiveTemperature
from .dirichlet_head import DirichletHead
from .head import EvidenceNetwork, HeadStudent, InformationNetwork
from .network import CentredExponentialHead, ExponentialHead, NetworkStudent
from .protocol import Student

__all__ = ["HeadStudent", "NetworkStudent", "Student"]

SAVED: dict[str, type] = {  # by their names in files, which never change
    "adaptive-temperature": AdaptiveTemperature,
    "dirichlet-head": DirichletHead,
    "evidence-network": EvidenceNetwork,
    "exponential-head": CentredExponentialHead,
    "head-student": HeadStudent,
    "information-network": InformationNetwork,
    "network-student": NetworkStudent,
    "plain-exponential-head": ExponentialHead,
    **ood.SAVED,
}
