"""The rules that Megatron's flags put on a layout, for checking scripts and for the search."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from configurator.layouts.columns import FULL, Column, Layouts
from configurator.layouts.rules import Rule, data_parallel
from configurator.layouts.software import TP_OVERLAP_SIZES
from configurator.megatron.known_flags import is_ignored
from configurator.megatron.releases import at_least
from configurator.recipes.kernels import TP_OVERLAP_HIDDEN_MULTIPLE
from configurator.recipes.schema import Recipe
from configurator.review.feature_conflicts import Holds, refused_rules
from configurator.review.flags import Edits, Flags, Values

RAMP = "--rampup-batch-size"
SCHEDULE = "--step-batch-size-schedule"
GROUP_SIZE = "--microbatch-group-size-per-virtual-pipeline-stage"
_ROUNDS_DOWN = "--decrease-batch-size-if-needed"
_BATCH_AXES = ("tp", "pp", "cp", "mbs")
# Two batches of a ramp decide what divides them all. The others are for remainders, which repeat.
_MOST_BATCHES_TRIED = 64
_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_AMOUNT = re.compile(r"(\d{1,16}(?:\.\d*)?(?:E\+?1?\d)?)([KMBT]?)")

Given = Mapping[str, Values]


class FlagRule(NamedTuple):
    rule: Rule
    fix: Edits | None = None  # for a script, as in `Problem`


def _needs(flag: str, what: str, axes: tuple[str, ...], holds: Holds) -> FlagRule:
    """Make the rule of a flag that changes only speed or memory, so a script can go without it."""
    return FlagRule(Rule(flag, axes, holds, f"{flag} needs {what}"), {flag: None})


def _without_cp(name: str, fix: Edits | None = None) -> FlagRule:
    rule = Rule(name, ("cp",), lambda r, x: x.cp == 1, f"{name} lacks context parallelism")
    return FlagRule(rule, fix)


_OF_SWITCHES = (
    _needs(
        "--tp-comm-overlap",
        "--sequence-parallel with tp above 1",
        ("sequence_parallel",),
        lambda r, x: x.sequence_parallel == 1,
    ),
    _needs(
        "--no-overlap-p2p-communication",
        "pp above 2 in an interleaved pipeline",
        ("pp", "vpp"),
        lambda r, x: (x.vpp == 1) | (x.pp > 2),
    ),
    *(
        _needs(flag, "an interleaved pipeline", ("vpp",), lambda r, x: x.vpp > 1)
        for flag in (
            "--overlap-param-gather-with-optimizer-step",
            "--overlap-p2p-communication-warmup-flush",
        )
    ),
    _needs(
        "--distribute-saved-activations",
        "tp above 1 and full recomputation, without --sequence-parallel",
        ("tp", "sequence_parallel", "recompute"),
        lambda r, x: (x.tp > 1) & (x.recompute == FULL) & (x.sequence_parallel == 0),
    ),
    _needs("--defer-embedding-wgrad-compute", "pp above 1", ("pp",), lambda r, x: x.pp > 1),
    _needs(
        "--moe-layer-recompute",
        "a job without full recomputation",
        ("recompute",),
        lambda r, x: x.recompute != FULL,
    ),
    _needs("--hybrid-context-parallel", "pp of 1", ("pp",), lambda r, x: x.pp == 1),
    FlagRule(
        Rule(
            "--use-torch-fsdp2",
            ("pp", "ep"),
            lambda r, x: (x.pp == 1) & (x.ep == 1),
            "--use-torch-fsdp2 needs pp of 1, and no expert parallelism",
        )
    ),
    _needs(
        "--use-tp-pp-dp-mapping",
        "pp of 1, or tp x cp equal to etp x ep",
        ("tp", "pp", "cp", "ep", "etp"),
        lambda r, x: (x.pp == 1) | (x.tp * x.cp == (x.etp * x.ep if r.model.experts else x.tp)),
    ),
    _without_cp("--use-legacy-models"),
)


def counts_of(given: Given, flag: str) -> list[int]:
    """Return a flag's values, or none of them unless all are whole numbers."""
    words = given.get(flag, ())
    counts = [int(x) for x in words if isinstance(x, str) and x.isdecimal() and len(x) < 18]
    return counts if len(counts) == len(words) else []


def scheduled_batches(given: Given) -> dict[int, int]:
    """Return the schedule's batches by their first token, in order; none if it is malformed."""
    text, steps = next(iter(given.get(SCHEDULE, ())), ""), {}
    for pair in text.upper().replace(",", " ").split() if isinstance(text, str) else ():
        amounts = [_AMOUNT.fullmatch(part) for part in pair.split(":")]
        numbers = [int(float(x[1]) * _SUFFIXES[x[2]]) for x in amounts if x]
        if len(amounts) != 2 or len(numbers) != 2 or numbers[0] in steps:
            return {}
        steps[numbers[0]] = numbers[1]
    is_sound = 0 in steps and all(0 < batch < 2**62 for batch in steps.values())
    return dict(sorted(steps.items())) if is_sound else {}


def _of_evaluation(given: Given) -> Iterator[FlagRule]:
    flags = ("--eval-global-batch-size", "--eval-micro-batch-size")
    gbs, mbs = (sum(counts_of(given, flag)) for flag in flags)

    def divides(r: Recipe, x: Layouts) -> Any:
        return (gbs or r.training.gbs) % ((mbs or x.mbs) * data_parallel(r.cluster.gpus, x)) == 0

    if gbs or mbs:
        whole = f"{flags[0]} {gbs}" if gbs else "gbs={training.gbs}"
        part = f"{flags[1]} {mbs}" if mbs else "mbs={mbs}"
        reason = f"for evaluation, {whole} must be a multiple of {part} x dp={{dp}}"
        yield FlagRule(Rule(flags[0], _BATCH_AXES, divides, reason))


def _of_kernels(given: Given, release: str) -> Iterator[FlagRule]:
    if given.get("--transformer-impl") == ("local",):
        name, fix = "--transformer-impl local", {"--transformer-impl": ("transformer_engine",)}
        yield _without_cp(name, fix)
        if "--use-legacy-models" not in given:
            rule = Rule(
                name,
                ("sequence_parallel",),
                lambda r, x: (x.sequence_parallel == 0) | (r.model.norm != "rmsnorm"),
                f"{name} lacks --sequence-parallel with RMSNorm",
            )
            yield FlagRule(rule, fix)
    elif given.get("--attention-backend") == ("unfused",):
        yield _without_cp("--attention-backend unfused", {"--attention-backend": None})
    has_graphs = "--enable-cuda-graph" in given or given.get("--cuda-graph-impl") == ("local",)
    padding = "--moe-pad-experts-for-cuda-graph-inference"
    if has_graphs and padding not in given and not at_least(release, "0.18"):
        reason = f"with ep={{ep}}, Megatron's own CUDA graphs need {padding}"
        yield FlagRule(Rule("--cuda-graph-impl local", ("ep",), lambda r, x: x.ep == 1, reason))
    if given.get("--cp-comm-type") == ("a2a",):
        rule = Rule(
            "--cp-comm-type a2a",
            ("tp", "cp"),
            lambda r, x: (x.cp == 1) | (r.model.kv_heads % (x.tp * x.cp) == 0),
            "with --cp-comm-type a2a, tp={tp} x cp={cp} must divide the {model.kv_heads} KV heads",
        )
        yield FlagRule(rule)


def _of_sinks(given: Given) -> Iterator[FlagRule]:
    """Yield Transformer Engine's rule that attention sinks with cp need the a2a exchange."""
    flag, exchange = "--softmax-type", "--cp-comm-type"
    if given.get(flag) in (("learnable",), ("off-by-one",)) and given.get(exchange) != ("a2a",):
        reason = f"with attention sinks, cp={{cp}} needs {exchange} a2a"
        yield FlagRule(Rule(flag, ("cp",), lambda r, x: x.cp == 1, reason), {exchange: ("a2a",)})


def _of_tp_overlap(given: Given) -> Iterator[FlagRule]:
    """Yield the limits of Transformer Engine's kernels, which neither it nor Megatron checks."""
    if (flag := "--tp-comm-overlap") not in given or given.get("--transformer-impl") == ("local",):
        return
    *others, last = map(str, TP_OVERLAP_SIZES)
    yield _needs(
        flag,
        f"tp of {', '.join(others)} or {last}: at {{tp}}, Transformer Engine launches no kernel",
        ("tp",),
        lambda r, x: (x.tp == 1) | np.isin(x.tp, TP_OVERLAP_SIZES),
    )
    yield _needs(
        flag,
        f"a hidden size that is a multiple of {TP_OVERLAP_HIDDEN_MULTIPLE}, not {{model.hidden}}",
        ("tp",),
        lambda r, x: (x.tp == 1) | (r.model.hidden % TP_OVERLAP_HIDDEN_MULTIPLE == 0),
    )


def _of_counts(given: Given) -> Iterator[FlagRule]:
    if sizes := counts_of(given, flag := "--hierarchical-context-parallel-sizes"):
        cp = math.prod(sizes[:8])
        reason = f"{flag} must multiply to cp={{cp}}"
        yield FlagRule(Rule(flag, ("cp",), lambda r, x: x.cp == min(cp, 2**62), reason))
    if any(instances := counts_of(given, flag := "--num-distributed-optimizer-instances")):

        def divides(r: Recipe, x: Layouts) -> Any:
            of_experts = x.ep * x.etp if r.model.experts else x.tp
            replicas = np.gcd(*(r.cluster.gpus // (x.pp * n) for n in (x.tp, of_experts)))
            return replicas % instances[0] == 0

        what = "to divide the number of replicas, also those of the experts"
        yield _needs(flag, what, ("tp", "pp", "ep", "etp"), divides)


def _of_batches(given: Given) -> Iterator[FlagRule]:
    ramp, group = counts_of(given, RAMP), counts_of(given, GROUP_SIZE)
    has_ramp, has_group = len(ramp) == 3 and all(ramp[:2]), any(group)
    scheduled = list(scheduled_batches(given).values())[:_MOST_BATCHES_TRIED]

    def batches(r: Recipe) -> list[int]:
        earlier = range(ramp[0], r.training.gbs, ramp[1]) if has_ramp else scheduled
        return list(earlier[:_MOST_BATCHES_TRIED])

    def samples_at_once(r: Recipe, x: Layouts) -> Column:
        return np.asarray(x.mbs * data_parallel(r.cluster.gpus, x))

    def divides(r: Recipe, x: Layouts) -> Any:
        if _ROUNDS_DOWN in given and has_ramp:
            return samples_at_once(r, x) <= ramp[0]
        return math.gcd(*batches(r)) % samples_at_once(r, x) == 0

    def fills_rounds(r: Recipe, x: Layouts) -> Any:
        """Make the checks at the start of Megatron's interleaved schedule."""
        size, at_once = group[0] if has_group else x.pp, samples_at_once(r, x)
        holds = size >= x.pp
        for batch in [*batches(r), r.training.gbs] if has_group else batches(r):
            count = batch // at_once
            holds = holds & (count >= size) & ((count % size == 0) | (count % size >= x.pp))
        return holds | (x.vpp == 1)

    flag = RAMP if has_ramp else SCHEDULE
    if has_ramp or scheduled:
        source = f"{RAMP} {ramp[0]} {ramp[1]}" if has_ramp else SCHEDULE
        name = f"{source} gives batches that are no multiple of"
        yield FlagRule(Rule(flag, _BATCH_AXES, divides, name + " mbs={mbs} x dp={dp}"))
    if has_group:
        reason = (
            f"with vpp={{vpp}}, {GROUP_SIZE} {group[0]} must lie between pp={{pp}} and the "
            "micro-batches of every step, and leave over none of them or at least pp"
        )
        yield FlagRule(Rule(GROUP_SIZE, (*_BATCH_AXES, "vpp"), fills_rounds, reason))
    elif has_ramp or scheduled:
        reason = "with vpp={vpp}, " + name + " mbs={mbs} x dp={dp} x pp={pp}"
        yield FlagRule(Rule(f"{flag}, interleaved", (*_BATCH_AXES, "vpp"), fills_rounds, reason))


def flag_rules(given: Given, release: str) -> list[FlagRule]:
    """Return the rules that these flags bring, beyond those that hold for every layout."""
    given = {flag: values for flag, values in given.items() if not is_ignored(flag, release)}
    rules = [each for each in _OF_SWITCHES if each.rule.name in given]
    rules += [*_of_tp_overlap(given), *_of_kernels(given, release), *_of_sinks(given)]
    rules += [FlagRule(*pair) for pair in refused_rules(Flags(given, {}, release))]
    return [*rules, *_of_counts(given), *_of_batches(given), *_of_evaluation(given)]
