"""Dirichlet models that learn from a teacher."""

from .. import support
from .dirichlet_head import DirichletHead
from .head import EvidenceNetwork, HeadStudent
from .network import CentredExponentialHead, ExponentialHead, NetworkStudent
from .protocol import Student
from .softening import Softening
from .task_head import TaskHead

__all__ = ["HeadStudent", "NetworkStudent", "Student"]

SAVED: dict[str, type] = {  # by their names in files, which never change
    "dirichlet-head": DirichletHead,
    "evidence-network": EvidenceNetwork,
    "exponential-head": CentredExponentialHead,
    "head-student": HeadStudent,
    "network-student": NetworkStudent,
    "plain-exponential-head": ExponentialHead,
    "softening": Softening,
    **support.SAVED,
    "task/head": TaskHead,
}
