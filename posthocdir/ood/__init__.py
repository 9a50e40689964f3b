"""Out-of-distribution scores from a model's activations, and their weighted sum. All is fitted on plain tensors."""

from .scores import BoundedScores, Scores
from .space import Depth, JointSpace
from .weighing import WeightedSum

SAVED: dict[str, type] = {  # by their names in files, which never change
    "ood/bounded-scores": BoundedScores,
    "ood/depth": Depth,
    "ood/joint-space": JointSpace,
    "ood/scores": Scores,
    "ood/weighted-sum": WeightedSum,
}
