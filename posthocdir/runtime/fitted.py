"""The building block of fitted state."""

import inspect
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

M = TypeVar("M", bound="FittedModule")


def _as_loaded(tensor: Tensor) -> Tensor:
    """With the strides that a file gives it, since others choose other kernels, which round differently."""
    dense = tensor.reshape(-1).contiguous().view(tensor.shape)
    return tensor if dense.stride() == tensor.stride() else dense


class FittedModule(nn.Module):
    """A module that can be saved without pickle, because it can be rebuilt from its fields.

    The fields are the keyword arguments of the constructor: tensors (kept as buffers), parameters, other such modules,
    lists of them, or JSON values. Declare them as class annotations. A subclass may also build layers in its own
    ``__init__``, after passing every argument up; those are saved by their weights.

    A constant that the answers depend on is a field with a default. It is saved like any other, so a new default
    leaves old files' answers alone.
    """

    declared: ClassVar[tuple[str, ...]] = ()  # the names of the annotated fields

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = [name for name, kind in inspect.get_annotations(cls).items() if "ClassVar" not in str(kind)]
        inherited = [name for base in cls.__bases__ for name in getattr(base, "declared", ())]
        cls.declared = tuple(dict.fromkeys([*inherited, *own]))

    def __init__(self, **fields: Any) -> None:
        super().__init__()
        cls = type(self)
        fields |= {name: getattr(cls, name) for name in cls.declared if name not in fields and hasattr(cls, name)}
        self.field_names = tuple(fields)
        for name, value in fields.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, _as_loaded(value))
            elif isinstance(value, list) and value and isinstance(value[0], nn.Module):
                self.add_module(name, nn.ModuleList(value))
            else:
                setattr(self, name, value)

    def fields(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.field_names}
        return {name: list(value) if isinstance(value, nn.ModuleList) else value for name, value in values.items()}

    def rows_kept(self) -> str | None:
        """What this part holds of single training rows, for the warning at `save`."""
        return None

    def replaced(self: M, **changes: Any) -> M:
        """A new module with some other fields. It shares the rest."""
        return type(self)(**{**self.fields(), **changes}).train(self.training)
