"""The settings of Muon. All are written out, since Megatron's defaults differ by release.

Each is None under AdamW.
"""

from typing import Any

from configurator.megatron.releases import at_least
from configurator.megatron.setting import Config, FlagValues, Setting
from configurator.recipes import muon
from configurator.recipes.schema import Recipe

SHARDED_MUON = "dist_muon"  # each replica updates some whole tensors, and sends them to the others
_RENAMED_IN = "0.18"


def _optimizer_flags(name: str | None, _: Config, release: str) -> FlagValues:
    if name == SHARDED_MUON and at_least(release, _RENAMED_IN):  # where that name is deprecated
        return {"--optimizer": "muon", "--use-distributed-optimizer": True}
    return {"--optimizer": name}


def _nesterov_flags(is_on: bool | None, _: Config, release: str) -> FlagValues:
    return {"--muon-nesterov" if at_least(release, _RENAMED_IN) else "--muon-use-nesterov": is_on}


def _buffer_flags(layout: str | None, _: Config, release: str) -> FlagValues:
    if at_least(release, "0.21"):
        return {"--layer-wise-param-layout": layout}
    return {"--no-use-layer-wise-param-layout": bool(layout)}


def _of_muon(field: str, value: Any, sections: str = "optimizer", **more: Any) -> Setting:
    def source(recipe: Recipe) -> Any:
        if not muon.uses_muon(recipe):
            return None
        return value(recipe) if callable(value) else value

    return Setting(field, source, sections=sections, **more)


MUON = (
    _of_muon(
        "optimizer", lambda r: SHARDED_MUON if r.layout.zero else "muon", codec=_optimizer_flags
    ),
    # From 0.18 on, Megatron-LM would pad the weights and gradients until every replica has as much
    # of each bucket as its largest matrix: with many replicas, several times the model. Bridge
    # does not.
    _of_muon(
        "layer_wise_param_layout",
        lambda r: "compact" if r.layout.zero else None,
        sections="",
        since=_RENAMED_IN,
        codec=_buffer_flags,
    ),
    _of_muon("muon_momentum", muon.MOMENTUM, is_costed=False),
    _of_muon("muon_nesterov", True, codec=_nesterov_flags, is_costed=False),
    _of_muon("muon_scale_mode", "spectral", is_costed=False),
    _of_muon("muon_extra_scale_factor", muon.UPDATE_RMS, is_costed=False),
    _of_muon("muon_num_ns_steps", muon.NEWTON_SCHULZ_STEPS),
    # "medium" iterates in bf16.
    _of_muon(
        "muon_fp32_matmul_prec", lambda r: "high" if r.training.precision == "fp32" else "medium"
    ),
    # Before 0.20 the default orthogonalizes each tp rank's block, so the update depends on tp.
    _of_muon("muon_tp_mode", "duplicated"),
    _of_muon(
        "muon_split_qkv",
        lambda r: muon.splits_qkv(r.model),
        flag=None,
        off_flag="--muon-no-split-qkv",
    ),
)


def muon_config(recipe: Recipe) -> Config:
    """Return what Muon changes in the settings of ZeRO, whose flat shards would cut matrices up."""
    if not muon.uses_muon(recipe):
        return {}
    return {"use_distributed_optimizer": False, "overlap_param_gather": False}
