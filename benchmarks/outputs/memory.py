"""Peak memory of a prediction on one large image, and of `fit` as the rows grow. It needs Linux with glibc."""

import ctypes
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from posthocdir import DirichletDistiller

from .camvid import UNet

SIZE, CLASSES = (512, 1024), 19
M_MMAP_THRESHOLD = -3


def peak(run: Callable[[], Any]) -> int:
    """The most bytes that were resident during `run`, over those before it."""

    def status(name: str) -> int:
        return 1024 * int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    run()
    return status("VmHWM") - before


def _batches(model: nn.Module, rows: int) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(rows // 8):
        with torch.no_grad():
            x = torch.rand(8, 3, 96, 128)
            y = model(x).argmax(1)
        yield x, y


def memory() -> dict[str, Any]:
    """Memory does not depend on the weights, so the networks are not trained."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)  # so that a freed tensor leaves the process
    torch.manual_seed(0)
    light = [nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 64, 2, 2), nn.ReLU(), nn.Conv2d(64, CLASSES, 1)]
    models = {"U-Net": UNet(CLASSES), "stride 8": nn.Sequential(*light, nn.Upsample(scale_factor=8, mode="bilinear"))}
    x = torch.rand(1, 3, *SIZE)
    uq = DirichletDistiller(task="pixels", random_state=0, verbose=False)
    added = {}
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # of the made-up data
        for name, model in models.items():
            uq.fit(model.eval(), _batches(model, 32), validation=_batches(model, 24))
            uq.predict_uncertainty(x)
            ours, own = peak(lambda: uq.predict_uncertainty(x)), peak(lambda model=model: model(x))
            added[name] = (ours - own) / (4 * CLASSES * x[0, 0].numel())
        fits = {
            rows: peak(lambda n=rows: uq.fit(model, _batches(model, n), validation=_batches(model, 24))) / 2**20
            for rows in (200, 800, 3200)
        }
    return {"added_logits": added, "fit_mebibytes": fits}
