"""What a job may change about the model whose weights it starts from."""

from collections.abc import Mapping

from configurator.errors import shown
from configurator.fields import as_plain
from configurator.recipes.schema import Model

Changes = Mapping[str, tuple[object, object]]  # by dotted field: the weights' value, and the job's

# With these changed, every weight keeps its shape and its place in the layer. Other heads of the
# same total width, or norms centred on zero, would keep the shapes too, but scramble the model.
_ADJUSTABLE = (
    *("rope_theta", "rope_theta_in_window", "rope_fraction", "rope_scaling", "rope_pattern"),
    *("sliding_window", "chunked_window", "relative_max_distance", "query_scaling"),
    *("attention_scale", "attention_softcap", "logit_softcap", "qkv_clip", "norm_eps"),
    *("activation", "glu_clamp", "glu_offset"),
    *("scaled_embeddings", "embedding_scale", "residual_scale", "logit_scale"),
    *("top_k", "normalize_top_k", "router", "indexer.top_k"),
)


def _is_adjustable(field: str, model: Model) -> bool:
    if field == "max_positions":
        return model.position != "learned"
    if field in ("attention_pattern", "full_attention_every"):  # else they only place a window
        return not model.gated_delta
    if field == "router.selection_bias":  # it is stored with the weights
        return False
    return field in _ADJUSTABLE or field.partition(".")[0] in _ADJUSTABLE


def forbidden_changes(changes: Changes, model: Model) -> Changes:
    """Return the changes that make the stored weights unusable for `model`."""
    return {field: pair for field, pair in changes.items() if not _is_adjustable(field, model)}


def _value_text(value: object) -> str:
    section = as_plain(value)
    if isinstance(section, dict) and "factor" in section:
        return f"{section['kind']} by {section['factor']:g}"
    return f"{value:.10g}" if isinstance(value, float) else shown(value)


def change_warnings(changes: Changes) -> list[str]:
    """Return a warning that lists the changes: they may mean that the preset is the wrong one."""
    listed = [
        f"model.{field} from {_value_text(before)} to {_value_text(now)}"
        for field, (before, now) in changes.items()
        if field != "max_positions"
    ]
    if not listed:
        return []
    return [f"The weights of init must adapt to a changed model: {'; '.join(listed)}."]
