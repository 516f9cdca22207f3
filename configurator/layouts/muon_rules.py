"""The layouts that Muon can run: one GPU, or one tp group, must have each matrix whole."""

from collections.abc import Callable
from typing import Any

from configurator.layouts.columns import OPTIMIZER_ON_HOST, Layouts
from configurator.layouts.rule import Rule
from configurator.recipes.muon import splits_qkv, uses_muon
from configurator.recipes.schema import Recipe


def _under_muon(
    name: str, axes: tuple[str, ...], allows: Callable[[Recipe, Layouts], Any], reason: str
) -> Rule:
    return Rule(name, axes, lambda r, x: not uses_muon(r) or allows(r, x), reason)


MUON_RULES = (
    # 0.21 has Muon for the second version of its FSDP, which we do not ask for.
    _under_muon(
        "muon_fsdp",
        ("zero",),
        lambda r, x: x.zero < 2,
        "Muon needs zero=0 or 1, not {zero}: FSDP cuts up the matrices that it orthogonalizes",
    ),
    _under_muon(
        "muon_offload",
        ("offload",),
        lambda r, x: x.offload != OPTIMIZER_ON_HOST,
        "offload=optimizer cannot run with Muon: Megatron has only Adam on the host",
    ),
    # From 0.18 on, its sharded Muon is wrapped only in bf16, and otherwise fails at the first step.
    _under_muon(
        "muon_fp32",
        ("zero",),
        lambda r, x: (
            (x.zero != 1) | (r.training.precision != "fp32") | (r.launch.engine == "megatron-core")
        ),
        "Muon with zero=1 and precision=fp32 needs engine=megatron-core",
    ),
    # Megatron splits a rank's rows into whole groups of queries, a key and a value. With less than
    # a group it fails at the first step, or from 0.19 on skips the split and so learns otherwise.
    _under_muon(
        "muon_kv_heads",
        ("tp",),
        lambda r, x: (x.tp <= r.model.kv_heads) | (not splits_qkv(r.model)),
        "with Muon, tp={tp} must be at most the {model.kv_heads} KV heads",
    ),
)
