"""Lengths of time, as people and Slurm write them."""

import re

from configurator.errors import shown
from configurator.fields import FieldError

MAX_DAYS = 365
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_WITH_UNIT = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhd])"


def duration_seconds(key: str, text: str) -> int:
    """Parse a duration such as `90s`, `1h30m`, `2d`, `04:00:00` or `1-12:00:00` into seconds.

    `90` and `1:30` are refused: Slurm would take both for minutes, and people often do not.
    """
    seconds, spelled = 0.0, text.strip().lower()
    if re.fullmatch(f"(?:{_WITH_UNIT} ?)+", spelled):
        parts = re.findall(_WITH_UNIT, spelled)
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    elif clock := re.fullmatch(
        r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5]?[0-9]):([0-5]?[0-9])", spelled
    ):
        units = zip(clock.groups("0"), "dhms", strict=True)
        seconds = sum(int(number) * _UNIT_SECONDS[unit] for number, unit in units)
    if not 1 <= seconds <= MAX_DAYS * _UNIT_SECONDS["d"]:
        raise FieldError(
            f"{key}={shown(text)} must be a time from 1s to {MAX_DAYS}d, with its unit: "
            "90m, 4h, 2d, 04:00:00 or 1-12:00:00."
        )
    return round(seconds)
