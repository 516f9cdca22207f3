"""Megatron's parser as rows of known_flags.txt, without their releases. Only for worker.py."""

import argparse
import enum


def text(value):
    if isinstance(value, list | tuple):
        return " ".join(map(text, value))
    return value.name if isinstance(value, enum.Enum) else "" if value is None else str(value)


def _forms(action):
    """Yield the spellings that mean the same, each group with what it stores if it is a switch."""
    if isinstance(action, argparse.BooleanOptionalAction):
        yield action.option_strings[::2], True
        yield action.option_strings[1::2], False
    else:
        yield action.option_strings, action.const


def parser_rows(parser):
    actions = parser._actions[1:]  # the first is --help
    # Of several flags for one argument, the first that has a default decides it.
    defaults = {x.dest: x.default for x in reversed(actions) if x.default is not argparse.SUPPRESS}
    for action in actions:
        kind = action.type.__name__ if action.type in (int, float) else ""
        takes = 1 if action.nargs is None else action.nargs
        choices = list(action.choices or ())
        for spellings, stored in _forms(action):
            dest = None if action.dest == spellings[0][2:].replace("-", "_") else action.dest
            turns_off = "off" if stored is False else None
            cells = (spellings, takes, kind, defaults.get(action.dest), choices, dest, turns_off)
            yield [text(cell) for cell in cells]
