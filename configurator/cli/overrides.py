"""Settings rewritten as the overrides that Hydra's grammar reads the way they were meant."""

import itertools
import re

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import MISSING

from configurator.cli.arguments import Setting, unquoted
from configurator.cli.interpolation import is_literal, require_readable
from configurator.cli.keys import (
    GROUPS,
    LIST_KEYS,
    SELECTORS,
    config_key,
    is_our_key,
    path_of,
    path_types,
)
from configurator.errors import InputError, shown
from configurator.fields import checked_as
from configurator.files.reading import escape_interpolations, path_exists
from configurator.recipes.schema import Launch

COMPARED = ("cluster", "gpu", "cluster.gpus")  # a list of these gives one table of them all
MAX_SWEEP_JOBS = 1000
MAX_BRACKETS = 200
_SWEEP_OF_TEXT = re.compile(r"(choice|glob|sort|shuffle)\(.*\)")


def override_of(setting: Setting, *, sweep: bool) -> str:
    """Return Hydra's override for a setting. Only with `sweep` may it have several values."""
    if setting.is_foreign:
        if parsed(setting, str(setting)).is_sweep_override() and not sweep:
            raise _too_many_values(setting)
        if setting.key[0] == "~" and is_our_key(setting.bare_key):
            return str(setting._replace(key=f"~{config_key(path_of(setting.bare_key))}"))
        return str(setting)
    if setting.text == MISSING:
        raise InputError(f"{shown(setting)} has no value.")
    if setting.path.startswith("launch.env."):  # a bad name would trip Hydra's parser
        Launch(env={setting.path.removeprefix("launch.env."): ""})
    takes_list = setting.path in (*LIST_KEYS, "keep") or path_types().get(setting.path) is tuple
    if setting.is_list and not takes_list and (setting.path in SELECTORS or not setting.is_text):
        raise _too_many_values(setting)
    value = _text_value(setting, sweep) if setting.is_text else _plain_value(setting, sweep)
    return f"{config_key(setting.path)}={value}"


def _text_value(setting: Setting, sweep: bool) -> str:
    """Quote text. Only names are split at commas, since paths and flags may hold them."""
    value = setting.value
    is_name = setting.path in SELECTORS or setting.is_choice
    is_bare = setting.text == value and not path_exists(value)
    if is_bare and _SWEEP_OF_TEXT.fullmatch(value) and (sweep or is_name):
        if not sweep:
            raise _too_many_values(setting)
        return value
    if not (is_bare and is_name and "," in value and "${" not in value):
        return _quoted(setting, setting.text)
    if not sweep:
        raise _too_many_values(setting)
    return ",".join(_quoted(setting, unquoted(name.strip())) for name in value.split(","))


def _plain_value(setting: Setting, sweep: bool) -> str:
    value = setting.value
    if (words := setting.words) is not None:
        return f"[{','.join(_quoted(setting, word) for word in words)}]"
    if value.replace(".", "").isalnum() and value.isascii():
        return value
    if value.startswith("${") and not (sweep and "},$" in value):  # the grammar nests none
        return _quoted(setting, value)
    override = parsed(setting, f"_={value}")
    if sweep or not override.is_sweep_override():
        return value
    values = swept_values(override, setting)
    if setting.path in LIST_KEYS:
        return f"[{','.join(values)}]"
    if len(values) > 1:
        raise _too_many_values(setting)
    return values[0]


def _quoted(setting: Setting, text: str) -> str:
    if setting.path not in SELECTORS:  # a file's name need not be Unicode
        checked_as(setting.key, text, str)
    if "${" in text and not (is_literal(setting.path) or path_exists(text)):
        require_readable(setting.key, text)
    elif config_key(setting.path) not in GROUPS:  # the name of an option is not unescaped
        text = escape_interpolations(text)
    return quoted_text(text)


def quoted_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parsed(setting: Setting, line: str, loader: ConfigLoader | None = None) -> Override:
    """Parse a setting's override with Hydra's grammar. The error names the setting."""
    parser, value = OverridesParser.create(loader), re.sub(r"'(?:\\.|[^'\\])*'", "", line)
    unreadable = f"{shown(setting)} cannot be read"
    try:
        if sum(map(value.count, "[{(")) <= MAX_BRACKETS:
            # Hydra builds a whole range in order to shuffle it, however long that takes.
            for inner in re.findall(r"\([^()]*(range\([^()]*\))", value):
                if len(swept_values(parser.parse_override(f"_={inner}"), setting)) > MAX_SWEEP_JOBS:
                    raise InputError(f"{unreadable}: its range has over {MAX_SWEEP_JOBS:,} values.")
            return parser.parse_overrides([line])[0]
    except (HydraException, RecursionError):
        pass
    raise InputError(
        f"{unreadable}. Write a number, a word, or a list such as [1,2,4]; in a list, put quotes "
        "around text."
    )


def swept_values(override: Override, setting: Setting) -> list[str]:
    """Return the values of a sweep. It stops at one more than the limit on jobs."""
    try:
        values = list(itertools.islice(override.sweep_string_iterator(), MAX_SWEEP_JOBS + 1))
    except (HydraException, AssertionError, ValueError):
        raise InputError(
            f"{shown(setting)} is not a list of values. Use a,b,c or range()."
        ) from None
    if not values:
        raise InputError(f"{shown(setting)} gives no values.")
    return values


def _too_many_values(setting: Setting) -> InputError:
    several = shown(setting.value.strip("[]"))
    advice = f"For a job each, sweep: configure -m {setting.key}={several}"
    if setting.path in COMPARED and "(" not in several:
        advice = f"To compare them, write {setting.key}=[{several}] without a verb or -m. {advice}"
    return InputError(f"{shown(setting)} gives several values, and one job takes one. {advice}")
