"""A record of one forward pass: which modules ran, in what order, on what."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from .calling import Inputs, call, private_inputs
from .linear import is_one_layer, weight_rank
from .outputs import Place, float_outputs, own_activations
from .taps import first_tensor

NARROW_VALUES = 2**16  # the largest intermediate result that is worth keeping as possible class scores
LAST_RESULTS = 8


@dataclass
class Call:
    """The last call of one module."""

    name: str
    module: nn.Module
    input: Tensor | None
    output: Tensor | None
    start: int  # how many layers with weight matrices had run when it was called
    depth: int  # the same when it returned
    level: int  # how many running modules enclosed it
    channels_last: bool  # whether the latest weights act on the last axis, as dense layers' do
    internal: bool  # whether it is only a piece of one layer, such as an adapter
    after: str | None = None  # the latest layer with weights, or None if that differs between its calls
    earlier: tuple[tuple[Any, Any], ...] = ()  # the inputs and outputs of its other calls, if all follow that layer


@dataclass
class Trace:
    calls: dict[str, Call] = field(default_factory=dict)  # in the order of returning
    outputs: dict[Place, Tensor] = field(default_factory=dict)
    results: list[Tensor] = field(default_factory=list)  # the last small matrices that were computed, if asked for
    returned: Any = None  # all that the model gave
    pieces: list["Trace"] = field(default_factory=list)  # the runs that it was joined from
    wrote: bool = False  # whether the model changed an input
    needs_order: bool = False  # whether it packed sequences that it took to be sorted

    @classmethod
    def join(cls, parts: list["Trace"]) -> "Trace":
        """The traces of several runs, as if they were one."""

        def joined(tensors: Sequence[Any]) -> Any:
            alike = all(x is not None and x.ndim and x.shape[1:] == tensors[0].shape[1:] for x in tensors)
            return torch.cat(list(tensors)) if alike else tensors[0]

        def call(calls: list[Call]) -> Call:
            return replace(calls[0], input=joined([c.input for c in calls]), output=joined([c.output for c in calls]))

        if len(parts) == 1:
            return parts[0]
        names = [name for name in parts[0].calls if all(name in part.calls for part in parts)]
        return cls(
            {name: call([part.calls[name] for part in parts]) for name in names},
            {place: joined([part.outputs[place] for part in parts]) for place in parts[0].outputs},
            [joined(results) for results in zip(*(part.results for part in parts), strict=False)],
            parts[0].returned,
            parts,
            any(part.wrote for part in parts),
            any(part.needs_order for part in parts),
        )


class _Results(TorchFunctionMode):
    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self.results = results

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        small = type(result) is Tensor and result.ndim == 2 and result.numel() <= NARROW_VALUES
        if small and result.is_floating_point():
            self.results[:] = [*self.results[1 - LAST_RESULTS :], result.clone()]
        return result


@torch.no_grad()
def trace(model: nn.Module, inputs: Inputs, takes_dict: bool, device: torch.device, results: bool = False) -> Trace:
    found, depth, channels_last, latest = Trace(), 0, True, ""
    running: list[tuple[int, bool]] = []  # for each module that is: its start, and whether it is or is in one layer

    def enter(module: nn.Module, arguments: Any) -> None:
        running.append((depth, bool(running) and (running[-1][1] or is_one_layer(module))))
        found.needs_order |= any(isinstance(x, PackedSequence) and x.sorted_indices is None for x in arguments)

    def leave(name: str, module: nn.Module, arguments: Any, keywords: Any, output: Any) -> None:
        nonlocal depth, channels_last, latest
        start, level = running.pop()[0], len(running)
        internal = bool(running) and running[-1][1]
        if level and not internal and (rank := weight_rank(module)):
            depth, channels_last, latest = depth + 1, rank == 2, name
        result = first_tensor(output)
        result = None if result is None else result.clone()  # later layers may work in place
        new = Call(
            name,
            module,
            first_tensor((*arguments, *keywords.values())),
            result,
            start,
            depth,
            level,
            channels_last,
            internal,
            latest,
        )
        if (before := found.calls.pop(name, None)) is not None:
            repeats = before.after == latest  # as in a loop over frames, and unlike a ReLU that several layers share
            new.after, new.earlier = (
                (latest, (*before.earlier, (before.input, before.output))) if repeats else (None, ())
            )
        found.calls[name] = new

    private = private_inputs(inputs, device)
    versions = [(x, x._version) for x in private.values() if isinstance(x, Tensor)]
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule) and ".parametrizations" not in f".{name}":
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(partial(leave, name), with_kwargs=True))
        if results:
            stack.enter_context(_Results(found.results))
        found.returned = call(model, private, takes_dict)
    found.outputs = float_outputs(found.returned)
    for name, x in own_activations(found.returned).items():
        found.calls[name] = Call(name, nn.Identity(), x, x, depth, depth, 0, x.ndim == 3, internal=True)
    found.wrote = any(x._version != version for x, version in versions)
    return found


def last_layers(layers: Sequence[Call], run: Callable[[], Tensor]) -> list[Call]:
    """Those of the `layers` whose values reach what `run` returns without passing through another of them."""
    cuts: list[tuple[Call, Tensor]] = []

    def cut(layer: Call, module: nn.Module, arguments: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor) or not output.is_floating_point() or output.is_inference():
            return None
        cuts.append((layer, output.detach().requires_grad_()))
        return cuts[-1][1].clone()

    with ExitStack() as stack, torch.enable_grad():
        for layer in layers:
            stack.enter_context(layer.module.register_forward_hook(partial(cut, layer)))
        if not (scores := run()).requires_grad or not cuts:
            return []
        reached = torch.autograd.grad(scores.sum(), [leaf for _, leaf in cuts], allow_unused=True)
    return list({layer.name: layer for (layer, _), x in zip(cuts, reached, strict=True) if x is not None}.values())
