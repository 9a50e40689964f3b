"""Other single-pass methods, behind the same interface."""

from .belief_matching import BeliefMatching
from .ddu import DDU, MixtureHead
from .due import DUE, InducingHead
from .duq import DUQ, KernelHead
from .evidential import Evidential
from .knn import KNN, NeighbourHead
from .knowledge_distiller import KnowledgeDistiller
from .mahalanobis import Mahalanobis, MahalanobisHead
from .post_net import DensityHead, PostNet, RadialFlow
from .prior_net import PriorNet
from .refined_laplace import RefinedLaplace, WeightSamples
from .shared.heads import ConcentrationHead, FeatureScale
from .sngp import SNGP, FourierHead
from .softmax import Softmax, SoftmaxHead

__all__ = [
    "DDU",
    "DUE",
    "DUQ",
    "KNN",
    "SNGP",
    "BeliefMatching",
    "Evidential",
    "KnowledgeDistiller",
    "Mahalanobis",
    "PostNet",
    "PriorNet",
    "RefinedLaplace",
    "Softmax",
]

SAVED: dict[str, type] = {  # by their names in files, which never change
    "belief-matching": BeliefMatching,
    "concentration-head": ConcentrationHead,
    "ddu": DDU,
    "density-head": DensityHead,
    "due": DUE,
    "duq": DUQ,
    "evidential": Evidential,
    "feature-scale": FeatureScale,
    "fourier-head": FourierHead,
    "inducing-head": InducingHead,
    "kernel-head": KernelHead,
    "knn": KNN,
    "knowledge-distiller": KnowledgeDistiller,
    "mahalanobis": Mahalanobis,
    "mahalanobis-head": MahalanobisHead,
    "mixture-head": MixtureHead,
    "neighbour-head": NeighbourHead,
    "post-net": PostNet,
    "prior-net": PriorNet,
    "radial-flow": RadialFlow,
    "refined-laplace": RefinedLaplace,
    "sngp": SNGP,
    "softmax": Softmax,
    "softmax-head": SoftmaxHead,
    "weight-samples": WeightSamples,
}
