"""Reading values that can be written in several ways, such as counts and data blends."""

import math
import re
import shlex
from typing import Any

from configurator.errors import InputError, shown

_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
WRITTEN_OUT_FROM = 1e5  # a plain number below this counts billions


def read_count(key: str, value: Any) -> float:
    """Read a count of parameters or tokens: `7`, `7B`, `110m`, `1.4T` or `7e9`."""
    match = re.fullmatch(r"([0-9._]+(?:e[-+]?[0-9]+)?) ?([kmbt]?)", str(value).strip().lower())
    try:
        number = float(match[1]) if match else math.nan
    except ValueError:
        number = math.nan
    if match:
        number *= _SUFFIXES.get(match[2], 1e9 if number < WRITTEN_OUT_FROM else 1)
    if not 1 <= number <= 1e18:
        raise InputError(
            f"{key}={shown(value)} must be a number above 0 and up to 1e18: in billions (7), "
            "with a suffix (110M, 7B, 1.4T) or written out (7e9)."
        )
    return round(number)


def take_tokens_per_parameter(config: dict[str, Any]) -> float | None:
    """Remove `tokens=20x` from the config and return the 20, or None for a count of tokens."""
    value = str(config.get("training", {}).get("tokens", "")).strip().lower()
    if not value.endswith("x"):
        return None
    number = float(value[:-1]) if re.fullmatch(r"[0-9]{1,7}(\.[0-9]+)?x", value) else 0
    if not number:
        raise InputError(
            f"tokens={shown(value)} must give the tokens for each parameter, as in tokens=20x."
        )
    del config["training"]["tokens"]
    return number


def _is_weight(word: Any) -> bool:
    return bool(re.fullmatch(r"-?[0-9.]+(e[-+]?[0-9]+)?", str(word)))


def read_data(value: Any) -> Any:
    """Read `synthetic`, a path, a list of paths, or Megatron's blend of weights and paths."""
    if value in ("synthetic", "null", None):
        return []
    words = value if isinstance(value, list) else re.split(r"[\s,]+", str(value).strip())
    if words and len(words) % 2 == 0 and all(map(_is_weight, words[::2])):
        try:
            pairs = zip(map(float, words[::2]), words[1::2], strict=True)
            return [{"path": path, "weight": weight} for weight, path in pairs]
        except ValueError:
            pass
    elif not isinstance(value, list):
        return [{"path": value, "weight": 1}]
    elif not any(map(_is_weight, words)):
        return [{"weight": 1, **(x if isinstance(x, dict) else {"path": x})} for x in words]
    raise InputError(f"data={shown(value)} must give a weight before each path: [0.7,a,0.3,b].")


def read_words(key: str, value: Any) -> Any:
    """Read a list of words, or a line that is split as a shell would split it."""
    if value in ("null", None):
        return []
    if isinstance(value, list):
        return [str(word).lower() if isinstance(word, bool) else str(word) for word in value]
    try:
        return shlex.split(str(value))
    except ValueError as error:
        raise InputError(f"{key}={shown(value)} cannot be split into words: {error}.") from None


def read_training(config: dict[str, Any]) -> dict[str, Any]:
    training = dict(config.get("training", {}))
    if "tokens" in training:
        training["tokens"] = read_count("tokens", training["tokens"])
    if "data" in training:
        training["data"] = read_data(training["data"])
    if "batch_schedule" in training:
        training |= _read_batch_schedule(training)
    return training


def _read_start(value: Any, run_tokens: int | None) -> float:
    """Return the tokens at which a batch starts.

    A small whole number counts billions, as in tokens=, only if the run is known to be that long.
    """
    if re.fullmatch(r"[0-9]{1,5}", str(value)) and not 0 < int(value) * 1e9 <= (run_tokens or 0):
        return int(value)
    return read_count("batch_schedule", value)


def _read_batch_schedule(training: dict[str, Any]) -> dict[str, Any]:
    """Return the schedule and its last batch. A typed `gbs` may also be the first one."""
    value, gbs = training["batch_schedule"], training.get("gbs")
    if value in ("null", None, []):
        return {"batch_schedule": []}
    # Megatron's own spelling is "0:256 10B:512".
    pairs = [x.split(":") for x in value.replace(",", " ").split()] if type(value) is str else value
    is_sound = isinstance(pairs, list) and all(
        isinstance(x, list) and len(x) == 2 and re.fullmatch(r"[0-9]{1,9}", str(x[1]))
        for x in pairs
    )
    if not (is_sound and pairs):
        raise InputError(
            f"batch_schedule={shown(value)} must be a list of [tokens,gbs], such as "
            "[[0,256],[10B,512]]."
        )
    schedule = [[_read_start(x, training.get("tokens")), int(batch)] for x, batch in pairs]
    if schedule[0][0] and gbs is not None:
        schedule.insert(0, [0, gbs])
    is_implied = gbs in (None, schedule[0][1])
    return {"batch_schedule": schedule, "gbs": schedule[-1][1] if is_implied else gbs}
