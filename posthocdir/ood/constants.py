"""Every constant that the default's answers depend on. docs/method.md gives the formulas that they enter."""

from typing import NamedTuple

# The joint space
FIT_ROWS = 10_000  # that it is fitted on, taken first from the rare classes
AXES = 32  # principal axes of each depth
DIRECTIONS = 64  # random ones, along which a wider layer's Mahalanobis distance is measured
WEIGHTS_SHARE = 0.5  # of the variance between class means that the last layer's weights are expected to explain
RIDGE = 0.01  # added to a layer's covariance, in its mean variance, and more where rows are fewer than channels
NEAREST = 2e-3  # the least squared distance, since rounding would decide the logarithm of a smaller one
ROWS_PER_PROTOTYPE = 3  # the fewest, on average

# The sum
SUMMED = ("teacher", "alignment", "logit_size", "prototypes", "layers")
LOWEST = -4.0  # of a standardised score, so that none can outvote the rest
STIFFNESS = 0.005  # of the prior that holds the logarithm of each weight to its usual value
LONGEST_INPUT = 8.0  # times the longest training row, past which an input is out of range. For a table it is 1
LONGEST_FEATURES = 0.99  # the quantile of the training rows' lengths, past which the last features are out of range
ROWS_AT_BOUND = 10  # that must share the extreme of a table's column, for a row past it to be out of range
RARE_SHARE = 0.7  # of an even share of the rows, under which a class is rare
RELIEF = 1.3  # standard deviations that its rows get back, for each factor of e by which it is rarer

# The Dirichlet
PRIOR = 0.3  # observations, shared evenly among the classes
GAINS = (1.0, 2.5)  # bounds on the nats of mutual information that a standard deviation of the sum is worth
MAX_LOG_EVIDENCE = 27.0
MAX_MEDIAN_LOG_EVIDENCE = 16.0  # which leaves room above the median row in float32
IN_DOUBT = 0.2  # the evidence at which a class counts as half in doubt
STEPS = 2  # toward the evidence that gives a row its mutual information
TEACHER_KNEE = 3.0  # a `Recipe`'s knee where the teacher is the only score

# The adaptive temperature
CLEAN_WEIGHT = 3.0  # of the clean rows' loss, against the perturbed copies'
CLEAN_CHANGE = 0.004  # nats: the most that it may move the clean rows' probabilities, on average
POWER_RIDGE = 0.01


class Recipe(NamedTuple):
    """What differs between tasks."""

    weights: tuple[float, ...] = (1.0, 1.0, 1.0, 2.0, 1.0)  # of `SUMMED`. The prototypes alone read every depth
    out_of_range: float = 8.0  # standard deviations of the sum, for each factor of e past either limit of length
    prototypes: int = 512  # shared equally among the classes, with at least one each
    knee: float = 4.0  # x nats under this ln e, the evidence e is divided by 1 + x, and not by exp x
    deeper: float = 1.0  # how many times as much as the one before an inner layer counts
    hinge: float | None = None  # the z under which the two distances count for nothing


# Where a row has many predictions most are easy, and the prior must flatten them less. No perturbed copies are run for
# those, so their weights are fixed. A pixel's features are few and local, and its logits tell most: its distances
# count only when they are large, and early layers see little but its colour. Long features make logits large, so their
# limit is enforced harder. A token's layers are those of a whole language model. A row of labels may rightly have none
# on, so small logits tell nothing.
RECIPES = {
    None: Recipe(),
    "pixels": Recipe((1.0, 0.0, 6.0, 2.0, 8.0), 16.0, 64, 7.0, deeper=3.0, hinge=1.25),
    "tokens": Recipe((1.0, 1.0, 1.0, 2.0, 3.0), knee=7.0),
    "multilabel": Recipe((1.0, 1.0, 0.0, 1.0, 3.0), knee=7.0),
}
