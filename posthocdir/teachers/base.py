"""What any teacher must offer, and what this library's teachers share as estimators."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ..base import UncertaintyEstimator
from ..data.batch import check_inputs
from ..inference.reading import one_class_predictor, read_batches
from ..inference.sampling import posterior_logits


@runtime_checkable
class Teacher(Protocol):
    """Anything that draws logits from a posterior. It needs no base class.

    One that has to learn first also has ``fit_teacher(model, batches)``. That gets a private copy of the model and a
    list of ``(inputs, labels)``, with labels as class indices or None, and returns the teacher to query.
    """

    def sample_logits(self, x: Any) -> Any:
        """Draw logits for the inputs `x`, which come as the model takes them.

        Returns
        -------
        Tensor or ndarray of shape (rows, samples, classes)
            Two or more samples, all finite.
        """


@dataclass(kw_only=True, eq=False, repr=False)
class PosteriorEstimator(UncertaintyEstimator):
    """A posterior over networks. `_solve` returns a `SampledNetwork`, or a `NetworkWithHead` with a `SampledHead`."""

    def sample_logits(self, x: Any) -> np.ndarray:
        """Logits drawn from the posterior. The same `x` gives the same draws.

        Returns
        -------
        ndarray of shape (rows, samples, classes)
        """
        parts = []
        one_class_predictor(self, "sample_logits")
        for batch in read_batches(self, x):
            check_inputs(batch)
            parts.append(posterior_logits(self.predictor_, batch).numpy())
        return np.concatenate(parts)
