"""`--help`: a text file for planning, and one for each verb."""

import textwrap
from pathlib import Path

from configurator.recipes.catalog import FAMILIES, PRESET_FAMILIES
from configurator.recipes.hardware import shipped_names

_WIDTH = 96


def help_text(verb: str | None) -> str:
    """Return a verb's help. Without a verb, return planning's, with all models and hardware."""
    text = Path(__file__).with_name(f"{verb or 'configure'}.txt").read_text(encoding="utf-8")
    if verb:
        return text.rstrip()
    names = {
        "Families": FAMILIES,
        "Presets": PRESET_FAMILIES,
        "GPUs": shipped_names("gpu"),
        "Clusters": shipped_names("cluster"),
    }
    lines = (f"{title}: {', '.join(x)}" for title, x in names.items())
    return "\n".join([text, *(textwrap.fill(x, _WIDTH, subsequent_indent="  ") for x in lines)])
