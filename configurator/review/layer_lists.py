"""The flags that choose layers by a period or by a list expression, such as `[0]*3+[1]*58`."""

from configurator.errors import shown
from configurator.megatron.layer_patterns import Frequency, frequency_in
from configurator.recipes.limits import MAX_LAYERS
from configurator.review.flags import Flags

EXPERT_LAYERS = "--moe-layer-freq"
WINDOW_LAYERS = "--window-attn-skip-freq"
LINEAR_LAYERS = "--linear-attention-freq"
LAYERS_WITHOUT_ROPE = "--no-rope-freq"
LIST_FLAGS = (EXPERT_LAYERS, WINDOW_LAYERS, LINEAR_LAYERS, LAYERS_WITHOUT_ROPE)


def parsed_frequency(flags: Flags, flag: str) -> Frequency | None:
    """Return the value of one of `LIST_FLAGS`, or None if it has none or an unknown one."""
    text = flags.value(flag)
    if not text or (flag, text) == (LAYERS_WITHOUT_ROPE, "0"):
        return None
    frequency = frequency_in(text)
    if frequency is None:
        raise flags.broken(
            f"{flag} takes a number above 0, or a list without spaces such as '[0]*3+[1]*58', "
            f"not {shown(text)}"
        )
    return frequency


def frequency_for(flags: Flags, flag: str, layers: int) -> Frequency | None:
    """Return `parsed_frequency` where it is in use, and so must suit the model's depth.

    Megatron's validation passes most lists of a wrong length. They fail when the model is built.
    """
    frequency = parsed_frequency(flags, flag)
    if frequency is None or flags.unknown or layers > MAX_LAYERS:
        return None
    is_resized = "model.layers" in flags.keys  # then it repeats or is cut, as a recipe's pattern
    if isinstance(frequency, int):
        if flag == LAYERS_WITHOUT_ROPE and layers % frequency and not is_resized:
            flags.require(False, f"{flag} {shown(frequency)} must divide the {layers} layers")
        return frequency if frequency <= MAX_LAYERS else MAX_LAYERS
    if flag == EXPERT_LAYERS and max(frequency, default=0) > 1:
        raise flags.broken(f"{flag} takes only 0 for a dense layer and 1 for one with experts")
    if flag == WINDOW_LAYERS:  # Megatron never looks at the rest
        frequency = frequency[:layers]
    if len(frequency) != layers and not (is_resized and frequency):
        raise flags.broken(f"{flag} lists {len(frequency)} layers, and the model has {layers}")
    return frequency
