"""The speed and memory features of ranked layouts, and the settings that would make them faster."""

from collections.abc import Sequence
from typing import NamedTuple

from configurator.fields import stored_fields
from configurator.layouts.pins import pin_text
from configurator.planning.extras import Extra
from configurator.recipes.schema import Layout

# The layout's keys that have no column of their own in the ranking.
_KEYS = (
    "recompute_layers",
    "dispatcher",
    "ep_overlap",
    "cuda_graphs",
    "loss",
    "activation_offload",
    "recompute_modules",
)


class OtherSettings(NamedTuple):
    cells: list[str]  # for each layout, its settings that not all layouts share
    lines: list[str]  # a sentence on those that all share, if there are any


def other_settings(layouts: Sequence[Layout]) -> OtherSettings:
    """Return the settings without a column of their own, as `key=value`."""
    rows = [_settings(layout) for layout in layouts]
    shared = [x for x in rows[0] if all(x in row for row in rows)]
    cells = [" ".join(x for x in row if x not in shared) for row in rows]
    subject = "Every layout above" if len(rows) > 1 else "This layout"
    return OtherSettings(cells, [f"{subject} also has {' '.join(shared)}."] if shared else [])


def _settings(layout: Layout) -> list[str]:
    used = stored_fields(layout)
    return [f"{key}={pin_text(key, used[key])}" for key in _KEYS if used.get(key)]


def extra_lines(extras: Sequence[Extra]) -> list[str]:
    """Return a sentence for each faster setting, first those that keep the numerics."""
    return [
        f"With {x.setting} it would be {x.speedup - 1:.0%} faster"
        + (", but the numerics would change." if x.changes_numerics else ".")
        for x in sorted(extras, key=lambda x: x.changes_numerics)
    ]
