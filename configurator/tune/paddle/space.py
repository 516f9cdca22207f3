"""The candidates that Paddle's search keys and static rules allow."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from configurator.errors import InputError, NoPlanError
from configurator.layouts.space import divisors
from configurator.recipes.schema import Recipe

T = TypeVar("T")

MAX_CANDIDATES = 50_000
GRANULARITIES = ("full", "full_attn", "core_attn")  # numbered so in `invalid_strategy`
GPU_DEGREES = ("dp_degree", "mp_degree", "pp_degree", "sharding_degree")
# The words of Paddle's patterns, and of our names.
SHORT_NAMES = {
    "dp": "dp_degree",
    "mp": "mp_degree",
    "pp": "pp_degree",
    "vpp": "vpp_degree",
    "sharding": "sharding_degree",
    "stage": "sharding_stage",
    "mbs": "micro_batch_size",
}
_TERM = re.compile(rf"({'|'.join(SHORT_NAMES)}|recompute|granularity)(\*|[0-9]{{1,7}})")

Pattern = tuple[tuple[str, int | None], ...]  # None: *, which means "turned on"


class Choice(NamedTuple):
    """One candidate under Paddle's keys, in the order in which Paddle passes them."""

    dp_degree: int
    mp_degree: int
    pp_degree: int
    vpp_degree: int
    micro_batch_size: int
    sharding_degree: int
    sharding_stage: int
    use_recompute: bool
    recompute_granularity: str

    @property
    def replicas(self) -> int:
        return self.dp_degree * self.sharding_degree

    @property
    def name(self) -> str:
        """The candidate's name. It omits keys without effect, so it survives new search lists."""
        idle = {"vpp": self.vpp_degree == 1, "stage": self.sharding_degree == 1}
        words = [f"{x}{getattr(self, key)}" for x, key in SHORT_NAMES.items() if not idle.get(x)]
        if self.use_recompute:
            words.append(self.recompute_granularity)
        return "-".join(words)

    def values(self, gbs: int) -> dict[str, Any]:
        """Return every value that `run_cmd` can pass to the script."""
        return {
            **self._asdict(),
            "local_batch_size": gbs // self.replicas,
            "gradient_accumulation_steps": gbs // self.replicas // self.micro_batch_size,
            "global_batch_size": gbs,
            "sequence_parallel": int(self.mp_degree > 1),
        }

    def matches(self, pattern: Pattern) -> bool:
        return all(self._has(word, number) for word, number in pattern)

    def _has(self, word: str, number: int | None) -> bool:
        if word == "recompute":
            return self.use_recompute == (number != 0)
        if word == "granularity":
            index = GRANULARITIES.index(self.recompute_granularity)
            return self.use_recompute and number in (None, index)
        if word == "stage":
            return self.sharding_degree > 1 and number in (None, self.sharding_stage)
        value: int = getattr(self, SHORT_NAMES[word])
        return (word == "mbs" or value > 1) if number is None else value == number


def pattern_of(text: str) -> Pattern | None:
    """Parse an `invalid_strategy` pattern such as `stage3_mp*`, or return None."""
    terms = [_TERM.fullmatch(part) for part in text.split("_")]
    pattern = tuple((x[1], None if x[2] == "*" else int(x[2])) for x in terms if x)
    return pattern if len(pattern) == len(terms) else None


@dataclass(frozen=True)
class PaddleSpace:
    allowed: Mapping[str, Collection[int]]  # for each key of SHORT_NAMES
    use_recompute: tuple[bool, ...]
    granularities: tuple[str, ...]  # in the order of GRANULARITIES
    layers: int | None
    split_by_mp: Mapping[str, int]  # the sizes that mp must divide, by their keys
    mp_within_node: bool
    pp_by_nodes: bool
    invalid: tuple[Pattern, ...]

    def _among(self, key: str, values: Iterable[int]) -> list[int]:
        return [value for value in values if value in self.allowed[key]]

    def _stages(self) -> list[int]:
        return self._among("sharding_stage", range(4))

    def named(self, name: str) -> Choice:
        """Return the candidate with this name: the inverse of `Choice.name`."""
        numbers = {SHORT_NAMES[x]: int(n) for x, n in re.findall(r"([a-z]+)([0-9]+)", name)}
        last_word = name.rpartition("-")[2]
        recomputes = last_word in GRANULARITIES
        return Choice(
            **{"vpp_degree": 1, "sharding_stage": self._stages()[0], **numbers},
            use_recompute=recomputes,
            recompute_granularity=last_word if recomputes else self.granularities[0],
        )

    def choices(self, base: Recipe) -> list[Choice]:
        """Return the legal candidates, plainest first.

        Like Paddle, it lists one stage where nothing is sharded, and one granularity where nothing
        is recomputed.
        """
        gbs, layers = base.training.gbs, math.gcd(base.model.layers, self.layers or 0)
        grids = _some(
            (x for x in self._grids(base, layers) if gbs % x.replicas == 0),
            f"dp_degree x sharding_degree must divide global_batch_size={gbs}",
        )
        sizes = self._among("micro_batch_size", divisors(gbs))
        batched = _some(
            (
                x._replace(micro_batch_size=size)
                for x in grids
                for size in sizes
                if gbs % (x.replicas * size) == 0 and gbs >= x.replicas * size * x.pp_degree
            ),
            f"global_batch_size={gbs} / (dp_degree x sharding_degree x micro_batch_size) must be "
            "a whole number, and at least pp_degree",
        )
        depths = self._among("vpp_degree", divisors(layers))
        interleaved = _some(
            (
                x._replace(vpp_degree=vpp)
                for x in batched
                for vpp in depths
                if vpp == 1 or _can_interleave(x, vpp, layers, gbs)
            ),
            f"vpp_degree above 1 needs pp_degree above 2, pp_degree x vpp_degree to divide the "
            f"{layers} layers, and pp_degree to divide the accumulation steps",
        )
        stages = self._stages()
        staged = _some(
            (
                x._replace(sharding_stage=stage)
                for x in interleaved
                for stage in (stages if x.sharding_degree > 1 else stages[:1])
                if x.sharding_degree == 1 or stage == 1 or (stage > 1 and x.pp_degree == 1)
            ),
            "sharding_degree above 1 needs sharding_stage 1, 2 or 3, and 1 in a pipeline",
        )
        whole = _bounded(
            x._replace(use_recompute=recomputes, recompute_granularity=granularity)
            for x in staged
            for recomputes in self.use_recompute
            for granularity in (self.granularities if recomputes else self.granularities[:1])
        )
        return _some(
            (x for x in whole if not any(map(x.matches, self.invalid))),
            "invalid_strategy rules out all that are otherwise legal",
        )

    def _grids(self, base: Recipe, layers: int) -> list[Choice]:
        """Return the legal ways to divide the GPUs among dp, mp, pp and sharding."""
        gpus, nodes = base.cluster.gpus, base.cluster.nodes
        sizes = {"gpus": gpus, **self.split_by_mp}
        within_node = self.mp_within_node and nodes > 1
        if within_node:
            sizes["gpus_per_node"] = base.cluster.gpus_per_node
        mps = _some(
            self._among("mp_degree", divisors(math.gcd(*sizes.values()))),
            f"mp_degree must divide {', '.join(f'{key}={n}' for key, n in sizes.items())}"
            + (" (the last unless enable_mp_prune is false)" if within_node else ""),
        )
        by_nodes = self.pp_by_nodes and nodes > 1
        depths = [pp for pp in divisors(math.gcd(gpus, layers)) if pp <= nodes + 1 or not by_nodes]
        node_limit = f", and be at most nodes + 1 = {nodes + 1} unless enable_pp_prune is false"
        pps = _some(
            self._among("pp_degree", depths),
            f"pp_degree must divide gpus={gpus} and the {layers} layers"
            + (node_limit if by_nodes else ""),
        )
        shardings = self._among("sharding_degree", divisors(gpus))
        return _some(
            (
                Choice(dp, mp, pp, 1, 1, sharding, 1, False, GRANULARITIES[0])
                for mp, pp, sharding in itertools.product(mps, pps, shardings)
                if gpus % (mp * pp * sharding) == 0
                and (dp := gpus // (mp * pp * sharding)) in self.allowed["dp_degree"]
            ),
            f"{' x '.join(GPU_DEGREES)} must be gpus={gpus}, and a degree that is absent is 1",
        )


def _can_interleave(choice: Choice, vpp: int, layers: int, gbs: int) -> bool:
    pp, steps = choice.pp_degree, gbs // (choice.replicas * choice.micro_batch_size)
    return pp > 2 and layers % (pp * vpp) == 0 and steps % pp == 0


def _bounded(items: Iterable[T]) -> list[T]:
    found = list(itertools.islice(items, MAX_CANDIDATES + 1))
    if len(found) > MAX_CANDIDATES:
        raise InputError(
            f"auto_tuner_json allows more than the limit of {MAX_CANDIDATES:,} candidates. "
            'Give lists in place of "auto" for sharding_degree, vpp_degree or micro_batch_size.'
        )
    return found


def _some(items: Iterable[T], rule: str) -> list[T]:
    if found := _bounded(items):
        return found
    raise NoPlanError(
        f"auto_tuner_json allows no candidate: {rule}. Allow more values there, or change gpus."
    )
