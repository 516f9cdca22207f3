"""From a size without embeddings to a shape, for `sizing=scaling`.

The ladder is one sequence of rungs, each wider or deeper than the last. A size takes the nearest
rung, so neither width nor depth shrinks as it grows, and the FFN's width makes up the difference.
"""

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from configurator.errors import InputError
from configurator.recipes.family import Family, Preset
from configurator.recipes.schema import MAX_LAYERS, Model
from configurator.sizing.counts import non_embedding_parameters
from configurator.sizing.overrides import check_fields, shared_ffn_beside
from configurator.sizing.round_numbers import round_multiples
from configurator.sizing.shape import (
    MAX_HIDDEN,
    SIZE_TOLERANCE,
    FamilyBlock,
    band_lr,
    band_of_width,
    require_size,
    require_sizes,
    size_error,
    size_label,
)

MAX_HEAD_DIM = 128  # larger heads would leave small models with only one or two
# Neither can be split or grouped. Nor can 3 and 5, but the gaps around those are too wide to skip.
SKIPPED_HEADS = (1, 7)
QUERY_GROUP = 4  # query heads that share a KV head, as in Llama 3 and Qwen 3 at 8B
DEPTHS = sorted([2, 6, *round_multiples(4, MAX_LAYERS)])
FFN_MULTIPLES = (1024, 512, 256, 128, 64, 32, 16, 8)  # the last are for small experts
MAX_FFN_STRETCH = 2  # how far the FFN may be from the family's proportion, either way
SHAPE_FIELDS = {"layers", "hidden", "heads", "kv_heads", "ffn", "expert_ffn"}


class Rung(NamedTuple):
    hidden: int
    layers: int


def ladder_model(family: Family, billions: float | None, fixed: Mapping[str, Any]) -> Preset:
    """Derive a model with that many parameters outside its embeddings, keeping `fixed` fields.

    Without a size, `fixed` gives width and depth. The training settings are those of the bands.
    """
    require_sizes(family)
    check_fields("model", fixed, Model)
    template = family.preset(family.template)
    ladder = _Ladder(family, template.model, fixed)
    if billions is None:
        model = ladder.model_at(Rung(fixed["hidden"], fixed["layers"]))
        billions = non_embedding_parameters(model) / 1e9
    else:
        model = ladder.model_of_size(billions)
    name = fixed.get("name", f"{family.name}_{size_label(billions)}_scaling")
    return Preset(replace(model, name=name), replace(template.training, lr=band_lr(family, model)))


class _Ladder(NamedTuple):
    family: Family
    template: Model
    fixed: Mapping[str, Any]

    @property
    def head_dim(self) -> int:
        return int(self.fixed.get("head_dim", min(self.template.head_dim, MAX_HEAD_DIM)))

    @property
    def width_unit(self) -> int:
        """What the width must be a multiple of, to split into whole heads."""
        if "heads" not in self.fixed:
            return math.lcm(64, self.head_dim * self.fixed.get("kv_heads", 1))
        return 64 if "head_dim" in self.fixed else math.lcm(64, 8 * self.fixed["heads"])

    def rungs(self) -> list[Rung]:
        fixed, unit = self.fixed, self.width_unit
        widths = round_multiples(unit, max(MAX_HIDDEN, unit))
        widths = [x for x in widths if x // self.head_dim not in SKIPPED_HEADS] or widths
        widths = [fixed["hidden"]] if "hidden" in fixed else widths
        return list(_staircase(widths, [fixed["layers"]] if "layers" in fixed else DEPTHS))

    def model_at(self, rung: Rung) -> Model:
        """Return the family's architecture at a rung's size, with the FFN in proportion."""
        band = band_of_width(self.family, rung.hidden)._replace(ffn=None, head_dim=None)
        if "heads" not in self.fixed and rung.hidden % self.head_dim == 0:
            band = band._replace(heads=rung.hidden // self.head_dim)
        model = FamilyBlock(self.template, {**self.fixed, "layers": rung.layers}).at(band)
        if "kv_heads" in self.fixed:
            return model
        return replace(model, kv_heads=_kv_heads(model.heads, self.template))

    def model_of_size(self, billions: float) -> Model:
        rungs = self.rungs()
        above = bisect.bisect(
            rungs, billions * 1e9, key=lambda rung: non_embedding_parameters(self.model_at(rung))
        )
        neighbours = [self.model_at(rung) for rung in rungs[max(above - 1, 0) : above + 1]]
        neighbours.sort(key=lambda x: size_error(x, billions, non_embedding_parameters))
        for model in self._adjusted(neighbours, billions):
            if size_error(model, billions, non_embedding_parameters) <= SIZE_TOLERANCE:
                return model
        nearest = neighbours[0]
        if len(rungs) == 1:
            require_size(nearest, billions, non_embedding_parameters)
        keys = ", ".join(f"model.{key}" for key in self.fixed if key in SHAPE_FIELDS)
        raise InputError(
            f"size={billions:g} cannot be reached within {SIZE_TOLERANCE:.0%}: the nearest "
            f"{self.family.name} model has {non_embedding_parameters(nearest) / 1e9:.3g}B "
            "parameters without embeddings. Change size, or "
            + (f"free one of {keys}." if keys else "give model.layers and model.hidden instead.")
        )

    def _adjusted(self, neighbours: list[Model], billions: float) -> Iterator[Model]:
        """Yield models nearer to the size, best first. Only fixed fields lead off the ladder."""
        if not self.fixed.keys() & {"ffn", "expert_ffn"}:
            yield from _with_other_ffns(neighbours[0], neighbours[-1], billions, self.fixed)
        yield neighbours[0]
        if not self.fixed.keys() & SHAPE_FIELDS:
            return
        if "layers" not in self.fixed:
            block = FamilyBlock(self.template, self.fixed)
            yield from (
                block.settle_depth(x, billions, non_embedding_parameters) for x in neighbours
            )
        elif "hidden" not in self.fixed:
            low, high = sorted((neighbours[0].hidden, neighbours[-1].hidden))
            widths = range(low, high + 1, self.width_unit)
            models = (self.model_at(Rung(width, self.fixed["layers"])) for width in widths)
            yield min(models, key=lambda x: size_error(x, billions, non_embedding_parameters))


def _staircase(widths: list[int], depths: list[int]) -> Iterator[Rung]:
    """Yield rungs that follow layers = (hidden / 33)^(3/4), one step in width or depth at a time.

    With that curve, GPT-3's 12 x 768, 32 x 4096 and 96 x 12288 are all rungs.
    """
    width = depth = 0
    while True:
        yield Rung(widths[width], depths[depth])
        width_step, depth_step = widths[width : width + 2], depths[depth : depth + 2]
        if len(width_step) == 1 and (len(depth_step) == 1 or len(widths) > 1):
            return
        # The curve at the geometric middle of each step, raised to the 8th power to stay in ints.
        is_too_shallow = math.prod(depth_step) ** 4 * 33**6 <= math.prod(width_step) ** 3
        if len(depth_step) == 2 and (len(width_step) == 1 or is_too_shallow):
            depth += 1
        else:
            width += 1


def _kv_heads(heads: int, template: Model) -> int:
    """Return the most KV heads that divide the template's and are about a quarter of the heads."""
    if template.kv_heads == template.heads:
        return heads
    common, most = math.gcd(heads, template.kv_heads), (heads + QUERY_GROUP // 2) // QUERY_GROUP
    return max((n for n in range(1, most + 1) if common % n == 0), default=1)


def _with_other_ffns(
    model: Model, other_rung: Model, billions: float, fixed: Mapping[str, Any]
) -> Iterator[Model]:
    """Yield the model with the FFN that comes nearest to the size, in ever finer multiples.

    They stop half way to the other rung, so that a larger size gives no smaller a model.
    """

    def with_ffn(width: int) -> Model:
        if not model.expert_ffn:
            return replace(model, ffn=width)
        shared = fixed.get("shared_expert_ffn", shared_ffn_beside(model, width))
        return replace(model, expert_ffn=width, shared_expert_ffn=shared)

    usual, count = model.active_ffn, non_embedding_parameters(model)
    per_column = non_embedding_parameters(with_ffn(usual + 1)) - count
    exact = usual + (billions * 1e9 - count) / per_column
    half_way = (non_embedding_parameters(other_rung) - count) / per_column / 2
    widths = []
    # Coarser steps than these would miss the size by more than their roundness is worth.
    for multiple in (x for x in FFN_MULTIPLES if x <= max(model.hidden // 4, 128)):
        nearest = round(exact / multiple) * multiple
        is_past = half_way and (nearest - usual) / half_way > 1
        widths.append(nearest - int(math.copysign(multiple, half_way)) if is_past else nearest)
    for width in (*widths, nearest):  # the last is for experts so narrow that no other lands
        if usual / MAX_FFN_STRETCH <= width <= usual * MAX_FFN_STRETCH:
            yield with_ffn(width)
