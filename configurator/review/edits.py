"""A change of layout as a change of a script's own flags."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from configurator.engines.environment import CONNECTIONS, environment
from configurator.errors import InputError
from configurator.layouts.splits import ChunkLayers, even_split, is_even
from configurator.megatron.flags import spelled
from configurator.megatron.known_flags import known_flags
from configurator.megatron.layer_patterns import layout_string, with_chunk_marks
from configurator.megatron.muon_settings import SHARDED_MUON
from configurator.megatron.pairs import recompute_config, zero_config
from configurator.megatron.releases import OLDEST
from configurator.megatron.setting import Config
from configurator.megatron.settings import SETTINGS
from configurator.recipes.limits import MAX_LAYERS
from configurator.recipes.schema import Recipe
from configurator.review.features import FEATURE_FLAGS, RECOMPUTED, WITHIN_EP_OVERLAP
from configurator.review.flag_rules import counts_of
from configurator.review.flags import Edits, Values
from configurator.review.hybrids import MTP_LAYERS, pattern_flag
from configurator.review.layout import (
    AXIS_FLAGS,
    CHUNKS_A_RANK,
    LAYERS_A_CHUNK,
    LAYOUT_STRING,
    SPLIT_FLAGS,
    UNEVEN,
)
from configurator.review.passthrough import emitted_flags

_OF_FSDP = ("--use-megatron-fsdp", "--use-torch-fsdp2", "--data-parallel-sharding-strategy")
_OF_SHARDING = ("--use-distributed-optimizer", "--overlap-param-gather", "--fp8-param-gather")


def _as_edits(config: Config) -> Edits:
    flags = spelled(map(SETTINGS.__getitem__, config), config, OLDEST)
    return {flag: () if x is True else (str(x),) if x else None for flag, x in flags.items()}


def _split(given: Mapping[str, Values], chunks: ChunkLayers | None, mtp_before_loss: bool) -> Edits:
    edits: dict[str, Values | None] = dict.fromkeys(SPLIT_FLAGS)
    sizes = {size for rank in chunks or () for size in rank}
    if chunks and len(sizes) > 1:
        mtp_layers = min(sum(counts_of(given, MTP_LAYERS)), MAX_LAYERS)
        edits[LAYOUT_STRING] = (layout_string(chunks, mtp_layers, mtp_before_loss),)
    elif chunks and len(chunks[0]) > 1 and LAYERS_A_CHUNK in given:
        edits[LAYERS_A_CHUNK] = (str(sizes.pop()),)
    elif chunks and len(chunks[0]) > 1:
        edits[CHUNKS_A_RANK] = (str(len(chunks[0])),)
    return edits


def _pipeline(given: Mapping[str, Values], changes: Mapping[str, Any]) -> Edits:
    edits: dict[str, Values | None] = {}
    if "chunk_layers" in changes or changes.get("pp") == 1:
        edits |= _split(given, changes.get("chunk_layers"), changes.get("mtp_before_loss", False))
    elif "pp" in changes and given.get(AXIS_FLAGS["pp"]) != (str(changes["pp"]),):
        edits |= dict.fromkeys((LAYOUT_STRING, *UNEVEN))
    if "vpp" in changes and "chunk_layers" not in changes:
        vpp = (str(changes["vpp"]),) if changes["vpp"] > 1 else None
        edits |= {LAYERS_A_CHUNK: None, LAYOUT_STRING: None, CHUNKS_A_RANK: vpp}
    return edits


def _hybrid_pipeline(
    given: Mapping[str, Values], changes: Mapping[str, Any], flag: str, pattern: str
) -> Edits:
    """Move the | of a hybrid's pattern. It needs none for an even split without virtual stages."""
    main, slash, predictions = pattern.partition("/")
    letters, old_pp = main.replace("|", ""), sum(counts_of(given, AXIS_FLAGS["pp"])) or 1
    old = old_pp, max((main.count("|") + 1) // old_pp, 1)
    pp = changes.get("pp", old_pp)
    vpp = changes.get("vpp", old[1] if pp == old_pp else 1)
    if "chunk_layers" not in changes and (pp, vpp) == old:
        return {}
    chunks = changes.get("chunk_layers") or even_split(len(letters), pp, vpp)
    if chunks is None and vpp > 1:
        raise InputError(f"pp={pp} x vpp={vpp} must divide the {len(letters)} layers of {flag}.")
    if chunks and (len(chunks[0]) > 1 or not is_even(chunks)):
        letters = with_chunk_marks(letters, chunks)
    return {**dict.fromkeys(SPLIT_FLAGS), flag: (letters + slash + predictions,)}


def _zero(given: Mapping[str, Values], zero: int) -> Edits:
    edits: dict[str, Values | None] = dict.fromkeys(_OF_FSDP)
    edits |= {"--use-distributed-optimizer": ()} if zero else dict.fromkeys(_OF_SHARDING)
    if given.get("--optimizer") in (("muon",), (SHARDED_MUON,)) and zero < 2:
        # Before 0.18, Megatron refuses Muon with the distributed optimizer.
        is_sharded = "--use-distributed-optimizer" in given
        edits["--optimizer"] = (SHARDED_MUON if zero and not is_sharded else "muon",)
        edits |= {} if is_sharded else {"--use-distributed-optimizer": None}
    if zero > 1:
        edits |= {**_as_edits(zero_config(zero)), CONNECTIONS: None}
    elif any(flag in given for flag in _OF_FSDP[:2]):
        edits["--ckpt-format"] = None
    return edits


def _recompute(mode: str, layers: int | None) -> Edits:
    edits = {"--recompute-activations": None, **_as_edits(recompute_config(mode, layers))}
    modules = () if mode == "selective" else FEATURE_FLAGS["recompute_modules"]
    return {**edits, **dict.fromkeys(modules)}


def _launched(recipe: Recipe) -> dict[str, Values]:
    """Return the flags and variables of our launch file for a recipe, without `extra_args`."""
    bare = replace(recipe, launch=replace(recipe.launch, extra_args=(), env={}))
    return emitted_flags(bare) | {name: (value,) for name, value in environment(bare).items()}


def feature_edits(recipe: Recipe, changes: Mapping[str, Any]) -> Edits:
    """Return the edits that give the script of a recipe other values of `FEATURE_FLAGS`' axes."""
    if changes.get("offload") == "parameters":
        raise InputError("offload=parameters is not for a Megatron-LM script.")
    if not changes:
        return {}
    changed = replace(recipe, layout=replace(recipe.layout, **changes))
    old, new = _launched(recipe), _launched(changed)
    names = (*new, *(x for x in old if x.startswith("--")))  # a variable may have other uses
    edits = {x: new.get(x) for x in names if old.get(x) != new.get(x)}
    edits |= {flag: new.get(flag) for axis in changes for flag in FEATURE_FLAGS[axis]}
    if changes.get("ep_overlap") is False:
        edits |= dict.fromkeys(WITHIN_EP_OVERLAP)
    if "moe_act" in (edits.get(RECOMPUTED) or ()):
        edits["--moe-grouped-gemm"] = ()
    defaults = {x: (known.default,) for x, known in known_flags(recipe.launch.megatron).items()}
    return {x: None if values == defaults.get(x) else values for x, values in edits.items()}


def layout_edits(given: Mapping[str, Values], changes: Mapping[str, Any]) -> Edits:
    """Return the edits that set these fields of a `Layout`, and remove flags that conflict."""
    of_pattern = pattern_flag(given) or ""
    pattern = next(iter(given.get(of_pattern, ())), None)
    if isinstance(pattern, str):
        edits = dict(_hybrid_pipeline(given, changes, of_pattern, pattern))
    else:
        edits = dict(_pipeline(given, changes))
    edits |= {flag: (str(changes[axis]),) for axis, flag in AXIS_FLAGS.items() if axis in changes}
    if "sequence_parallel" in changes:
        edits["--sequence-parallel"] = () if changes["sequence_parallel"] else None
    if changes.get("tp") == 1 or not changes.get("sequence_parallel", True):
        edits["--tp-comm-overlap"] = None
    if "zero" in changes:
        edits |= _zero(given, changes["zero"])
    if "recompute" in changes:
        edits |= _recompute(changes["recompute"], changes.get("recompute_layers"))
    return edits
