"""The training loop's own parts, against torch's."""

import copy
from functools import partial

import torch
from problems import blobs, mlp
from torch.nn import functional as F

from posthocdir.data.batch import Batch
from posthocdir.data.rows import Rows
from posthocdir.fitting.training import Schedule, train


def test_it_takes_the_steps_of_torchs_adamw_and_scheduler():
    def groups(model):
        first, *rest = model.parameters()
        return [{"params": [first], "lr": 0.002}, {"params": rest}]

    (x, y), ours, schedule = blobs(30), mlp(8, 3), Schedule(40, 0.01, weight_decay=0.1)
    theirs, rows = copy.deepcopy(ours), Rows([Batch({"x": x}, y)])
    train(
        ours, lambda batch: F.cross_entropy(ours(batch.inputs["x"]), batch.y), rows, schedule, parameters=groups(ours)
    )
    optimiser = torch.optim.AdamW(groups(theirs), 0.01, weight_decay=0.1)
    rates = torch.optim.lr_scheduler.LambdaLR(optimiser, partial(schedule.factor, 40))
    for _ in range(40):
        optimiser.zero_grad()
        F.cross_entropy(theirs(x), y).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimiser.step()
        rates.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)
