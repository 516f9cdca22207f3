"""A table of layouts, with one NumPy column per axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from configurator.recipes.layout import (
    DISPATCHERS,
    LOSSES,
    OFFLOAD_MODES,
    OFFLOADABLE_MODULES,
    RECOMPUTABLE_MODULES,
    RECOMPUTE_MODES,
    Layout,
)

Column = NDArray[Any]

AXES = (
    "tp",
    "pp",
    "vpp",
    "cp",
    "ep",
    "etp",
    "mbs",
    "zero",
    "sequence_parallel",
    "recompute",
    "recompute_layers",
    "offload",
    "recompute_modules",
    "activation_offload",
    "dispatcher",
    "ep_overlap",
    "cuda_graphs",
    "loss",
)
NONE, SELECTIVE, FULL = range(len(RECOMPUTE_MODES))
ON_DEVICE, OPTIMIZER_ON_HOST, PARAMETERS_ON_HOST = range(len(OFFLOAD_MODES))
ALLTOALL, ALLGATHER, DEEPEP, HYBRIDEP = range(len(DISPATCHERS))
PLAIN_LOSS, NATIVE_LOSS, TE_LOSS = range(len(LOSSES))
ALL_LAYERS = 0  # in the recompute_layers column
USUAL_MODULES = 0  # in the recompute_modules column
_MODES = {
    "recompute": RECOMPUTE_MODES,
    "offload": OFFLOAD_MODES,
    "dispatcher": DISPATCHERS,
    "loss": LOSSES,
}
_SWITCHES = ("sequence_parallel", "ep_overlap", "cuda_graphs")
# A set of modules is a bit mask, and negative so that it cannot be taken for a count of layers.
_MODULES = {"recompute_modules": RECOMPUTABLE_MODULES, "activation_offload": OFFLOADABLE_MODULES}


def encoded(axis: str, value: Any) -> int:
    """Return an axis's value as the integer that its column holds. A feature that is off is 0."""
    if axis in _MODES:
        return _MODES[axis].index(value)
    if isinstance(value, tuple):
        return -sum(1 << _MODULES[axis].index(module) for module in value)
    return 0 if value is None else int(value)


def decoded(axis: str, number: int) -> Any:
    if axis in _MODES:
        return _MODES[axis][number]
    if number < 0:
        return tuple(name for bit, name in enumerate(_MODULES[axis]) if -number >> bit & 1)
    if axis == "recompute_layers" or axis in _MODULES:
        return number or None
    return bool(number) if axis in _SWITCHES else number


def has_module(axis: str, column: Column, *modules: str) -> Column:
    """Return where a column of `recompute_modules` or `activation_offload` names any of these."""
    return np.asarray(np.maximum(-column, 0) & -encoded(axis, modules) > 0)


class Layouts:
    """Columns of equal length, as attributes. A table that is being built lacks some axes."""

    def __init__(self, **columns: Column) -> None:
        self.columns = columns

    def __getattr__(self, axis: str) -> Column:
        try:
            return self.columns[axis]
        except KeyError:
            raise AttributeError(axis) from None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()))) if self.columns else 1

    @classmethod
    def of(cls, layouts: Sequence[Layout]) -> "Layouts":
        return cls(
            **{axis: np.array([encoded(axis, getattr(x, axis)) for x in layouts]) for axis in AXES}
        )

    @classmethod
    def joined(cls, tables: Sequence["Layouts"]) -> "Layouts":
        names = tables[0].columns
        return cls(**{name: np.concatenate([t.columns[name] for t in tables]) for name in names})

    def select(self, rows: Column | slice) -> "Layouts":
        if isinstance(rows, slice):
            return Layouts(**{name: column[rows] for name, column in self.columns.items()})
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows  # once for all the columns
        return Layouts(**{name: column.take(rows, 0) for name, column in self.columns.items()})

    def replace(self, **columns: Column) -> "Layouts":
        return Layouts(**{**self.columns, **columns})

    def values(self, row: int) -> dict[str, Any]:
        """Return one row's axes, with the values that `Layout` uses."""
        present = (axis for axis in AXES if axis in self.columns)
        return {axis: decoded(axis, int(self.columns[axis][row])) for axis in present}


def recomputed_share(x: Layouts, chunk_layers: Column) -> Column:
    """Return the fully recomputed share of a chunk that has `chunk_layers` layers."""
    some = np.minimum(x.recompute_layers / chunk_layers, 1)
    return np.asarray((x.recompute == FULL) * np.where(x.recompute_layers == ALL_LAYERS, 1, some))
