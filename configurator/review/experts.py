"""The experts and the router that Megatron builds from its flags."""

from typing import Any

from configurator.megatron import layer_patterns, pairs
from configurator.megatron.architecture_settings import ROUTER
from configurator.review.flags import Flags
from configurator.review.layer_lists import EXPERT_LAYERS, frequency_for, parsed_frequency
from configurator.review.settings import read_config

SHARED_WIDTH = "--moe-shared-expert-intermediate-size"
_SCORES = "--moe-router-score-function"
_GROUPS, _TOP_GROUPS = "--moe-router-num-groups", "--moe-router-group-topk"


def _check_groups(flags: Flags, experts: int, top_k: int) -> None:
    groups, top_groups = (flags.count(flag, low=0) for flag in (_GROUPS, _TOP_GROUPS))
    if not top_groups or flags.unknown:
        return
    if not groups:
        raise flags.broken(f"{_TOP_GROUPS} needs {_GROUPS}")
    if experts % groups:
        raise flags.broken(f"{_GROUPS} {groups} must divide --num-experts {experts}")
    if top_groups > groups:
        raise flags.broken(f"{_TOP_GROUPS} {top_groups} is above {_GROUPS} {groups}")
    if experts >= top_k > (within := experts // groups * top_groups):
        raise flags.broken(
            f"--moe-router-topk {top_k} is above the {within} experts of {_TOP_GROUPS} {top_groups}"
        )


def _routing(flags: Flags, experts: int, top_k: int) -> dict[str, Any]:
    _check_groups(flags, experts, top_k)
    config = dict(read_config(flags, ("moe_router_pre_softmax", *(x.field for x in ROUTER))))
    scores = config["moe_router_score_function"]
    flags.require(
        top_k > 1
        or config["moe_router_pre_softmax"]
        or scores != "softmax"
        or flags.peek("--moe-router-load-balancing-type") == "sinkhorn",
        "--moe-router-topk 1 needs --moe-router-pre-softmax",
    )
    if scores == "sqrtsoftplus":  # it routes as sigmoid does, and the flag is passed through
        config["moe_router_score_function"] = "sigmoid"
        flags.taken.remove(_SCORES)
    return pairs.routing_of(config, top_k)


def expert_values(flags: Flags, experts: int, top_k: int, layers: int | None) -> dict[str, Any]:
    """Return the fields of a `Model` with experts. `layers` is None if a pattern places them."""
    if layers is None:
        parsed_frequency(flags, EXPERT_LAYERS)
    frequency = layers and frequency_for(flags, EXPERT_LAYERS, layers)
    return {
        "expert_ffn": flags.count("--moe-ffn-hidden-size", "model.expert_ffn"),
        "shared_expert_ffn": flags.count(SHARED_WIDTH, low=0) or 0,
        "shared_expert_gate": flags.switch("--moe-shared-expert-gate"),
        **_routing(flags, experts, top_k),
        **(layer_patterns.expert_fields(frequency, layers) if layers and frequency else {}),
    }
