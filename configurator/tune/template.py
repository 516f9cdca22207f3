"""A user's command, with placeholders such as {tp} for the layout."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from configurator.engines import axes_for
from configurator.engines.command import RECIPE_NAME
from configurator.engines.megatron_lm import flag_words
from configurator.errors import InputError, shown, suggestion
from configurator.files.recipe_file import recipe_text
from configurator.layouts.columns import AXES
from configurator.layouts.pins import NONE_WORDS, Pins
from configurator.layouts.splits import even_split
from configurator.megatron.flags import layout_flags, spelled
from configurator.megatron.setting import FlagValues
from configurator.megatron.settings import PLANNED, megatron_config
from configurator.recipes.schema import Layout, Recipe
from configurator.tune.records import Option, Start
from configurator.tune.trial_candidates import PLAIN_FEATURES, plain_pins

MEGATRON_FLAGS = "megatron_flags"
_WHOLE_LAYOUT = ("recipe", MEGATRON_FLAGS)
_DERIVED = ("stage_layers", "dp", "accumulation", "gbs", "seq", "gpus", "nodes", "steps", "out")
_NAMES = (*AXES, *_WHOLE_LAYOUT, *_DERIVED)
# For {name:text}. Any other figure is off at 1.
_OFF = {**vars(Layout()), "zero": 0}
# ${x} is for a shell of the user's, and {{x}} stands for {x}.
_PLACE = re.compile(r"(?<!\$)(?:\{\{[a-z_]+(?::[^{}]*)?\}\}|\{([a-z_]+)(?::([^{}]*))?\})")
_SHELL_WORDS = ("|", "||", "&&", ";", ">", ">>", "<", "2>&1")


def require_plain_command(words: Sequence[str]) -> None:
    if not words:
        raise InputError("command is empty. Give the one that starts your training.")
    needs_shell = [x for x in words if x in _SHELL_WORDS] + re.findall(r"^\w+=", words[0])
    if needs_shell:
        raise InputError(
            f"command has {shown(needs_shell[0])}, but no shell runs it. Set variables with "
            "env.NAME=, or write command=\"bash -c '...'\"."
        )


class Template:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = words
        self.names = {match[1] for word in words for match in _PLACE.finditer(word) if match[1]}
        for name in sorted(self.names.difference(_NAMES)):
            raise InputError(
                f"command has {{{name}}}, which is not known. {suggestion(name, _NAMES)} "
                "To pass the braces on, double them."
            )
        if any(f"{{{MEGATRON_FLAGS}" in x and x != f"{{{MEGATRON_FLAGS}}}" for x in words):
            raise InputError(f"command must have {{{MEGATRON_FLAGS}}} as a word by itself.")
        self._takes_all = not self.names.isdisjoint(_WHOLE_LAYOUT)
        if not (self._takes_all or self.names.intersection(AXES)):
            raise InputError(
                "command has no placeholder for the layout, so every trial would be the same. "
                'Write, for example, command="python train.py --tp {tp} --micro-batch {mbs}".'
            )

    def pins(self, recipe: Recipe, given: Pins) -> Pins:
        """Return pins that hold each axis without a placeholder as given, or at its default."""
        if self._takes_all:  # but a feature also needs code or variables, which it may not have
            plain = plain_pins(recipe)
            return {x: values for x, values in plain.items() if x not in self.names} | dict(given)
        untold = [axis for axis in axes_for(recipe) if axis not in self.names]
        if several := [axis for axis in untold if len(given.get(axis, ())) > 1]:
            raise InputError(
                f"{several[0]} has several values, and command has no {{{several[0]}}}."
            )
        # With experts, these two follow from tp and ep.
        following = ("etp", "sequence_parallel") if recipe.model.experts else ()
        return {x: (getattr(Layout(), x),) for x in untold if x not in following} | dict(given)

    def expressible(self, options: Sequence[Option]) -> list[Option]:
        """Return one option per distinct command. Without {stage_layers}, splits must be even."""
        if self._takes_all:
            return list(options)
        told = options if "stage_layers" in self.names else filter(None, map(_even, options))
        distinct: dict[tuple[str, ...], Option] = {}
        for option in told:
            distinct.setdefault(tuple(self.start(option, Path(), False).words), option)
        return list(distinct.values())

    def start(self, option: Option, folder: Path, is_full_run: bool) -> Start:
        """Return the command with its placeholders filled in from the option's recipe."""
        recipe, values = option.recipe, _values(option.recipe, folder)

        def filled(place: re.Match[str]) -> str:
            name, text_if_on = place.groups()
            if name is None:
                return place[0][1:-1]
            if text_if_on is not None:
                return place[2] if values[name] != _OFF.get(name, 1) else ""
            return _text(name, values[name], recipe)

        words: list[str] = []
        for word in self.words:
            if word == f"{{{MEGATRON_FLAGS}}}":
                words += map(str, flag_words(_megatron_flags(recipe)))
            elif (text := _PLACE.sub(filled, word)) or not word:
                words.append(text)
        needs_file = "recipe" in self.names and not is_full_run
        return Start(words, {RECIPE_NAME: recipe_text(recipe)} if needs_file else {})


def _text(name: str, value: Any, recipe: Recipe) -> str:
    if name == "recompute_modules":  # a command cannot know which are the usual ones
        is_selective = recipe.layout.recompute == "selective"
        value = tuple(megatron_config(recipe)[name] or ["core_attn"]) if is_selective else "none"
    if value is None:
        return NONE_WORDS[name]
    if isinstance(value, tuple):
        return ",".join(value)
    return str(value).lower() if type(value) is bool else str(value)


def _megatron_flags(recipe: Recipe) -> FlagValues:
    """Return the flags of the layout, and those that its features add."""
    plain = replace(recipe, layout=replace(recipe.layout, **PLAIN_FEATURES))
    ours, others = (
        spelled(PLANNED, megatron_config(x), recipe.launch.megatron) for x in (recipe, plain)
    )
    return {**layout_flags(recipe), **{x: ours[x] for x in ours if ours[x] != others.get(x)}}


def _values(recipe: Recipe, folder: Path) -> dict[str, Any]:
    layout, training = recipe.layout, recipe.training
    return {
        **vars(layout),
        "stage_layers": ",".join(str(sum(rank)) for rank in recipe.chunk_layers),
        "accumulation": recipe.microbatches,
        "gbs": training.gbs,
        "seq": training.seq,
        "steps": training.steps,
        "gpus": recipe.cluster.gpus,
        "nodes": recipe.cluster.nodes,
        "out": folder,
        "recipe": folder / RECIPE_NAME,
    }


def _even(option: Option) -> Option | None:
    recipe, layout = option.recipe, option.recipe.layout
    chunks = even_split(recipe.model.layers, layout.pp, layout.vpp)
    if chunks is None:
        return None
    if layout.pp == 1:
        return option
    layout = replace(layout, chunk_layers=chunks, mtp_before_loss=False)
    return replace(option, recipe=replace(recipe, layout=layout))
