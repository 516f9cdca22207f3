"""The flags whose start-up checks we do not know in full, so that a verdict does not cover them."""

import fnmatch

from configurator.review.flags import Flags
from configurator.review.hybrids import STOCK_SPECS, spec_name

# Megatron reads a file, a checkpoint or a Python object that these name, and checks what it finds.
_READ_ELSEWHERE = (
    *("--use-checkpoint-args", "--use-mp-args-from-checkpoint-args", "--spec"),
    *("--data-args-path", "--per-split-data-args-path", "--per-dataset-sequences-path"),
    *("--te-precision-config-file", "--fp?-quantizer-factory", "--tp-comm-overlap-cfg"),
    *("--nccl-communicator-config-path", "--result-rejected-tracker-filename"),
)
# Subsystems of which we know at most the first conditions. A value follows its flag.
_SUBSYSTEMS = (
    *("--transformer-impl inference_optimized", "--moe-training-matches-inference"),
    *("--batch-invariant-*", "--moe-ep-invariant-combine"),
    *("--moe-megakernel-*", "--moe-virtual-expert-load-balance"),
    *("--triton-autotune-*", "--fault-injector-*", "--use-kitchen-attention"),
)
UNCOVERED = (*_READ_ELSEWHERE, *_SUBSYSTEMS)


def uncovered_flags(flags: Flags) -> list[str]:
    """Return the given flags of the release that Megatron may refuse for a reason unknown to us."""
    found = []
    for flag in (flag for flag in flags.given if flag in flags.known):
        if flag == "--spec" and spec_name(flags) in ("local", *STOCK_SPECS):
            continue
        for spelled in (flag, f"{flag} {flags.peek(flag)}"):
            if any(fnmatch.fnmatchcase(spelled, pattern) for pattern in UNCOVERED):
                found.append(spelled)
                break
    return found
