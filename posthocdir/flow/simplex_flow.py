"""A normalising flow on the simplex (Wang and Ji, Section 4.3 and Appendix D)."""

import torch
from torch import Tensor, nn

from ..dirichlet.simplex import from_sticks, stick_log_density, to_sticks
from ..runtime import draws
from ..runtime.fitted import FittedModule
from ..runtime.imports import require
from ..runtime.precision import wide


class _Conditioner(nn.Module):
    """The shift and log scale of one coupling. Both start at zero, so the coupling starts as the identity."""

    def __init__(self, inputs: int, outputs: int, width: int, softening: float) -> None:
        super().__init__()
        self.inputs, self.softening = inputs, softening
        self.hidden, self.output = draws.linear(max(inputs, 1), width), draws.linear(width, 2 * outputs)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        # Coordinates run to the thousands near a corner. Two classes leave none to condition on.
        z = z / (z.abs() + self.softening) if self.inputs else z.new_zeros(*z.shape[:-1], 1)
        shift, log_scale = self.output(self.hidden(z).relu()).chunk(2, -1)
        return shift, log_scale.tanh()


class SimplexFlow(FittedModule):
    """Stick-breaking, affine couplings (Dinh et al., 2016) with the coordinates reversed between them, then back."""

    n_classes: int
    n_couplings: int
    width: int
    softening: float  # a conditioner sees z / (|z| + softening)

    def __init__(self, n_classes: int, n_couplings: int, width: int = 32, softening: float = 4.0) -> None:
        super().__init__(n_classes=n_classes, n_couplings=n_couplings, width=width, softening=softening)
        self.split = (n_classes - 1) // 2
        self.conditioners = nn.ModuleList(
            _Conditioner(self.split, n_classes - 1 - self.split, width, softening) for _ in range(n_couplings)
        )

    def halve(self) -> None:
        """Move each coupling halfway to the identity."""
        for name, weight in self.named_parameters():
            if ".output." in name:
                weight.detach().div_(2)

    def _couplings(self) -> list:
        # pyro's transforms cache their last call, so each call builds its own, which makes threads safe
        coupling = require("pyro.distributions.transforms").AffineCoupling
        return [coupling(self.split, conditioner) for conditioner in self.conditioners]

    def forward(self, log_probs: Tensor) -> Tensor:
        """Carry samples of the Dirichlet to samples of the refined distribution."""
        z = to_sticks(log_probs)
        for coupling in self._couplings():
            z = coupling(z).flip(-1)
        return from_sticks(z.flip(-1) if self.n_couplings % 2 else z)

    def inverse(self, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """The sticks that `forward` carries to `log_probs`, and the log-determinant of this inverse on sticks."""
        z = to_sticks(log_probs)
        z, log_det = z.flip(-1) if self.n_couplings % 2 else z, torch.zeros_like(z[..., 0])
        for coupling in reversed(self._couplings()):
            after = z.flip(-1)
            z = coupling.inv(after)
            log_det = log_det - coupling.log_abs_det_jacobian(z, after)
        return z, log_det

    def log_density(self, log_probs: Tensor, alpha: Tensor) -> Tensor:
        """ln q(λ) on the simplex (Eq. 20), for `log_probs` (rows, samples, classes) and `alpha` (rows, classes)."""
        sticks, log_det = self.inverse(log_probs)
        return stick_log_density(wide(sticks), wide(alpha)[:, None]) + wide(log_det) - wide(log_probs).sum(-1)
