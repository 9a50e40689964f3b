"""What released files and pickles need, and nothing else does. Its answers must never change."""

from . import heads_2
from .heads import DirichletHead, Discount, EvidenceNetwork, Support

SAVED: dict[str, type] = {
    "format-1/dirichlet-head": DirichletHead,
    "format-1/discount": Discount,
    "format-1/evidence-network": EvidenceNetwork,
    "format-1/support": Support,
    "format-2/cause": heads_2.Cause,
    "format-2/depth": heads_2.Depth,
    "format-2/dirichlet-head": heads_2.DirichletHead,
    "format-2/discount": heads_2.Discount,
    "format-2/prototypes": heads_2.Prototypes,
    "format-2/softening": heads_2.Softening,
    "format-2/support": heads_2.Support,
    "format-2/task/head": heads_2.TaskHead,
}
