"""Costing each distinct combination of a few axes once, however many layouts share it."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, cast

import numpy as np

from configurator.cost.shard import Shard
from configurator.layouts.columns import Column, Layouts
from configurator.layouts.space import COARSE_AXES

Result = TypeVar("Result")

FEWEST_ROWS = 500  # below which spreading a result takes longer than computing it for each row


def once_each(shard: Shard, axes: Sequence[str], cost: Callable[[Shard], Result]) -> Result:
    """Return `cost(shard)`, for a cost that reads only the coarse axes and `axes`.

    The result is a number, a column, or lists, tuples, dicts and dataclasses of them.
    """
    x = shard.layouts
    # Only the search's tables have splits. The rows of the others may differ in the job as well.
    if "split" not in x.columns or len(x) < FEWEST_ROWS:
        return cost(shard)
    axes = [*COARSE_AXES, *axes]
    rows, places = distinct_rows([x.columns[name] for name in axes])
    if 2 * len(rows) > len(x):
        return cost(shard)
    few = Layouts(**{axis: x.columns[axis][rows] for axis in axes})
    return cast(Result, _spread(cost(Shard(shard.job, few)), places))


def distinct_rows(columns: Sequence[Column]) -> tuple[Column, Column]:
    """Return one row index per distinct combination, and each row's index among those."""
    keys = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns if len(keys) else ():
        low, high = int(column.min()), int(column.max())
        if low < high:
            if keys.max() >= 2**62 // (high - low + 1):
                keys = np.unique(keys, return_inverse=True)[1]
            keys = keys * (high - low + 1) + (column - low)
    _, rows, places = np.unique(keys, return_index=True, return_inverse=True)
    return rows, places


def _spread(value: Any, places: Column) -> Any:
    if isinstance(value, np.ndarray) and value.ndim:
        return value.take(places, axis=-1)
    if isinstance(value, dict):
        return {key: _spread(item, places) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_spread(item, places) for item in value]
        return getattr(value, "_make", type(value))(items)
    if is_dataclass(value):
        return cast(Any, type(value))(
            *(_spread(getattr(value, x.name), places) for x in fields(value))
        )
    return value
