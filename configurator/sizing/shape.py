"""From a size to a shape: width from NeMo's bands, depth from the exact count."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from configurator.errors import InputError
from configurator.recipes.bands import Band
from configurator.recipes.catalog import family_named
from configurator.recipes.family import MIN_LAYERS, Family, Preset
from configurator.recipes.schema import MAX_LAYERS, Model
from configurator.sizing.counts import active_parameters, parameters
from configurator.sizing.overrides import (
    FFN_PLACEMENT,
    check_fields,
    shared_ffn_beside,
    with_overrides,
)

SIZE_TOLERANCE = 0.05
NARROW_WIDTHS = (512, 384, 256, 192, 128, 64)  # below the first band, with heads of 64
MAX_HIDDEN = 65536

Count = Callable[[Model], int]  # the parameters that a size counts


@dataclass(frozen=True)
class Shape:
    """A derived model's dimensions. For an encoder-decoder, `layers` is each stack's depth."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    lr: float
    parameters: int


class Sized(NamedTuple):
    preset: Preset
    notes: tuple[str, ...] = ()


def derive_shape(family: str, size: float) -> Shape:
    """Return the shape and peak learning rate of a `family` model of `size` billions."""
    model, training = sized_model(family_named(family), size, {}).preset
    return Shape(
        layers=model.layers,
        hidden=model.hidden,
        heads=model.heads,
        kv_heads=model.kv_heads,
        head_dim=model.head_dim,
        ffn=model.active_ffn,
        lr=training.lr,
        parameters=parameters(model),
    )


def size_error(model: Model, billions: float, count: Count = parameters) -> float:
    return abs(count(model) / (billions * 1e9) - 1)


def size_label(billions: float) -> str:
    """Format a size for a name: 7 as `7b`, 1.3 as `1p3b`, 0.125 as `125m`."""
    label = f"{billions:.4g}b" if billions >= 1 else f"{billions * 1000:.4g}m"
    return label.replace(".", "p")


def _derived_name(family: Family, billions: float) -> str:
    """Return a name for a derived model that cannot be mistaken for a preset's."""
    name = f"{family.name}_{size_label(billions)}"
    return f"{name}_derived" if name in family.rows else name


def band_lr(family: Family, model: Model) -> float:
    billions = active_parameters(model) / 1e9
    return next((band for band in family.bands if band.holds(billions)), family.bands[-1]).lr


def sized_model(
    family: Family, billions: float, fixed: Mapping[str, Any], template: Preset | None = None
) -> Sized:
    """Derive a model of the family with about that many parameters, keeping `fixed` fields."""
    if isinstance(billions, bool) or not (isinstance(billions, int | float) and billions > 0):
        raise InputError(f"size={billions!r} must be a number of billions above 0.")
    require_sizes(family)
    check_fields("model", fixed, Model)
    template = template or family.preset(family.template)
    fixed = {"name": _derived_name(family, billions), **fixed}
    block = FamilyBlock(template.model, fixed)
    band = _band_for(family, block, billions)
    notes: tuple[str, ...] = ()
    if "layers" in fixed and "hidden" in fixed:
        model = block.at(band_of_width(family, fixed["hidden"]))
        require_size(model, billions)
    elif "layers" in fixed:
        model = _settle_width(family, block, billions)
        if (
            template.model.dense_layers
            and model.expert_ffn
            and not fixed.keys() & {"ffn", "expert_ffn"}
        ):
            model = _settle_experts(model, billions, fixed)
    elif "hidden" in fixed:
        model = block.settle_depth(block.at(band_of_width(family, fixed["hidden"])), billions)
    else:
        model = _widest_with_enough_layers(family, band, block, billions)
        if model.hidden != band.hidden:
            few = "almost no" if family.min_layers == MIN_LAYERS else "too few"
            notes = (
                f"Hidden size {band.hidden} would leave {few} layers beside the embeddings, "
                f"so it is {model.hidden}.",
            )
    if size_error(model, billions) > 0.5:
        raise InputError(
            f"size={billions:g} cannot be reached: the nearest {family.name} model has "
            f"{parameters(model) / 1e9:.3g}B parameters. Change size, or model.vocab, "
            "model.hidden or model.layers."
        )
    return Sized(Preset(model, replace(template.training, lr=band.lr)), notes)


def require_sizes(family: Family) -> None:
    """Refuse to derive a shape for a family that has no rule for it."""
    if family.why_no_size:
        raise InputError(
            f"model={family.name} takes no size, nor days to choose one: {family.why_no_size}. "
            f"Name a preset, and change fields such as model.layers: {', '.join(family.rows)}."
        )


def require_size(model: Model, billions: float, count: Count = parameters) -> None:
    if size_error(model, billions, count) > SIZE_TOLERANCE:
        which = "parameters" if count is parameters else "parameters without embeddings"
        raise InputError(
            f"size={billions:g} contradicts the model, whose shape is fixed and has "
            f"{count(model) / 1e9:.3g}B {which}. Leave size out, or name a family "
            "and leave model.layers or model.hidden free."
        )


def unsized_model(family: Family, fixed: Mapping[str, Any]) -> Preset:
    """Return the family's block at a width and depth that are both given."""
    check_fields("model", fixed, Model)
    template = family.preset(family.template)
    model = FamilyBlock(template.model, fixed).at(band_of_width(family, fixed["hidden"]))
    name = fixed.get("name", _derived_name(family, round(parameters(model) / 1e9, 3)))
    return Preset(replace(model, name=name), replace(template.training, lr=band_lr(family, model)))


class FamilyBlock(NamedTuple):
    """A family's template model, to be scaled, and the fields that the user fixed."""

    template: Model
    fixed: Mapping[str, Any]

    def at(self, band: Band) -> Model:
        template, fixed, hidden = self.template, self.fixed, band.hidden
        head_dim = fixed.get("head_dim")
        heads = fixed.get("heads") or (max(hidden // head_dim, 1) if head_dim else band.heads)
        if "kv_heads" in fixed and "heads" not in fixed and heads % fixed["kv_heads"]:
            heads = max(round(heads / fixed["kv_heads"]), 1) * fixed["kv_heads"]
            if hidden % (8 * heads):  # then the heads keep their size, and no longer add up
                head_dim = head_dim or band.head_dim or hidden // band.heads

        def scaled(width: int) -> int:
            return _aligned(width * hidden / template.hidden)

        if latent := template.latent_attention:
            # The proportions of DeepSeek-V2-Lite and GLM-4.7-Flash, up to the template's ranks.
            q_rank = latent.q_rank and min(latent.q_rank, _aligned(hidden * 3 / 8))
            kv_rank = min(latent.kv_rank, _aligned(hidden / 4))
            latent = replace(latent, q_rank=q_rank, kv_rank=kv_rank)
            head_dim = head_dim or template.head_dim
        ffn = band.ffn or scaled(template.ffn)
        if template.dense_layers:  # too few to matter for the size, so they may as well split well
            ffn = _aligned(ffn, 256)
        expert_ffn = template.expert_ffn and scaled(template.expert_ffn)
        kv_heads = heads
        if template.kv_heads != template.heads:
            kv_heads = math.gcd(heads, template.kv_heads)
            if kv_heads == heads:  # so few heads that they would no longer share
                kv_heads = math.gcd(heads, heads // 2)
        scaled_model = replace(
            template,
            hidden=hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim or band.head_dim or _head_size(hidden, heads, template),
            ffn=ffn,
            expert_ffn=expert_ffn,
            shared_expert_ffn=shared_ffn_beside(template, expert_ffn or 0),
            latent_attention=latent,
            # The "small init" of Nguyen and Salazar (2019); a fixed deviation diverges when wide.
            init_std=min(0.02, round(math.sqrt(2 / (5 * hidden)), 4)),
        )
        return with_overrides(scaled_model, {**self._depth(fixed.get("layers")), **fixed})

    def _depth(self, layers: int | None) -> dict[str, int]:
        """Return the fields for a depth. Dense first layers keep their share, and at least one."""
        template, fixed = self.template, self.fixed
        if layers is None:
            return {}
        is_open = fixed.get("experts", True) and not fixed.keys() & FFN_PLACEMENT
        if not (template.dense_layers and is_open):
            return {"layers": layers}
        share = round(template.dense_layers * layers / template.layers)
        return {"layers": layers, "dense_layers": min(max(share, 1), layers - 1)}

    def settle_depth(self, model: Model, billions: float, count: Count = parameters) -> Model:
        """Return the model at the depth within tolerance that has most divisors, or the nearest."""

        def at_depth(layers: int) -> Model:
            return with_overrides(model, self._depth(layers))

        @functools.cache
        def excess(layers: int) -> float:
            return count(at_depth(layers)) / (billions * 1e9) - 1

        depths = range(min(self.fixed.get("dense_layers", 0) + 1, MAX_LAYERS - 1), MAX_LAYERS + 1)
        low, high = (_count_below(x, depths, excess) for x in (-SIZE_TOLERANCE, SIZE_TOLERANCE))
        if close := depths[low:high]:
            most = max(map(_divisor_count, close))
            best = [layers for layers in close if _divisor_count(layers) == most]
        else:
            best = list(depths[max(low - 1, 0) : low + 1])
        return at_depth(min(best, key=lambda layers: abs(excess(layers))))


def _count_below(limit: float, depths: range, value: Callable[[int], float]) -> int:
    """Return at how many depths a growing value is below a limit.

    It grows almost in a straight line, so a guess and a few steps cost less than a bisection.
    """
    near = depths[:64]
    slope = (value(near[-1]) - value(near[0])) / (len(near) - 1)
    guess = (limit - value(near[0])) / slope if slope else 0
    count = math.ceil(min(max(guess, 0), len(depths)))
    while count and value(depths[count - 1]) >= limit:
        count -= 1
    while count < len(depths) and value(depths[count]) < limit:
        count += 1
    return count


def _aligned(width: float, multiple: int = 64) -> int:
    return max(round(width / multiple), 1) * multiple


def _head_size(hidden: int, heads: int, template: Model) -> int:
    if hidden % heads or (template.position == "rope" and hidden // heads % 2):
        raise InputError(
            f"model.heads={heads} does not split the hidden size {hidden} into even heads. "
            "Change model.heads or model.hidden, or set model.head_dim."
        )
    return hidden // heads


def _band_for(family: Family, block: FamilyBlock, billions: float) -> Band:
    """Return the band for a size. With experts, it goes by the active parameters."""
    has_experts = block.fixed.get("experts", block.template.experts)
    expert_fields = ("experts", "top_k", "vocab")
    plain = block._replace(fixed={k: block.fixed[k] for k in expert_fields if k in block.fixed})
    for band in family.bands:
        active = billions
        if has_experts and math.isfinite(billions):
            model = plain.settle_depth(plain.at(band), billions)
            active *= active_parameters(model) / parameters(model)
        if band.holds(active):
            return band
    last = family.bands[-1]
    raise InputError(
        f"size={billions:g} is beyond the limit for {family.name}: sizes go "
        f"{'up to' if last.includes_limit else 'to just below'} {last.limit_billions:g} billion "
        f"{'active ' if has_experts else ''}parameters. For a larger model, give model.layers "
        "and model.hidden instead of size."
    )


def band_of_width(family: Family, hidden: int) -> Band:
    """Return the nearest band, rescaled to the width `hidden`."""
    near = min(family.bands, key=lambda band: abs(math.log(band.hidden / hidden)))
    if near.hidden == hidden:
        return near
    sizes = (128, 64) if hidden >= 2048 and not near.head_dim else (64,)
    head_dim = next((size for size in (*sizes, 32, 16, 8) if hidden % size == 0), hidden)
    ffn = near.ffn and _aligned(near.ffn * hidden / near.hidden)
    return near._replace(hidden=hidden, heads=hidden // head_dim, ffn=ffn)


@functools.cache
def _divisor_count(number: int) -> int:
    return sum(number % divisor == 0 for divisor in range(1, number + 1))


def _settle_width(family: Family, block: FamilyBlock, billions: float) -> Model:
    """Return the model at the roundest width within tolerance, or else at the nearest."""
    fixed = block.fixed
    unit = math.lcm(64, 8 * fixed.get("heads", 1), 64 * fixed.get("kv_heads", 1))

    def at(hidden: int) -> Model:
        return block.at(band_of_width(family, hidden))

    low, high = 1, max(MAX_HIDDEN // unit, 1)  # in units; the count grows with the width
    while low < high:
        middle = (low + high) // 2
        too_small = parameters(at(middle * unit)) < billions * 1e9
        low, high = (middle + 1, high) if too_small else (low, middle)
    models = [at(units * unit) for units in range(max(low - 8, 1), low + 8)]
    close = [model for model in models if size_error(model, billions) <= SIZE_TOLERANCE]
    if not close:
        return min(models, key=lambda model: size_error(model, billions))
    return max(close, key=lambda model: math.gcd(model.hidden, 1024))


def _settle_experts(model: Model, billions: float, fixed: Mapping[str, Any]) -> Model:
    """Return the model with its expert width nudged to bring the size within tolerance."""
    kept = {key: fixed[key] for key in fixed.keys() & {"shared_expert_ffn"}}
    widths = (model.active_ffn + step for step in (0, -32, 32, -16, 16))
    models = (with_overrides(model, {"expert_ffn": x, **kept}) for x in widths if x > 0)
    return next((x for x in models if size_error(x, billions) <= SIZE_TOLERANCE), model)


def _narrower_bands(family: Family, band: Band) -> Iterator[Band]:
    yield from reversed(family.bands[: family.bands.index(band) + 1])
    for hidden in NARROW_WIDTHS:
        if hidden < family.bands[0].hidden:
            yield band_of_width(family, hidden)


def _widest_with_enough_layers(
    family: Family, band: Band, block: FamilyBlock, billions: float
) -> Model:
    for narrower in _narrower_bands(family, band):
        model = block.settle_depth(block.at(narrower), billions)
        if model.layers + model.decoder_layers >= family.min_layers:
            break
    return model
