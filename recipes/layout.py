"""What the search decides: how a job is spread over GPUs, and how it trades time for memory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from configurator.errors import shown, suggestion
from configurator.fields import Checked, FieldError, OneOf, Parsed, Range, checked_as, rarely_set
from configurator.recipes.limits import Batch, Degree, Depth, DepthOrZero

RECOMPUTE_MODES = ("none", "selective", "full")
OFFLOAD_MODES = ("none", "optimizer", "parameters")  # each includes those before it
LIBRARIES = ("deepep", "hybridep")  # each brings the dispatcher of its name
DISPATCHERS = ("alltoall", "allgather", *LIBRARIES)
LOSSES = ("plain", "native", "te")  # unfused, Megatron's fused one, Transformer Engine's
# By Megatron's names, in the order in which a layer runs them.
RECOMPUTABLE_MODULES = (
    *("mla_up_proj", "core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts"),
)
OFFLOADABLE_MODULES = (
    *("attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act"),
)


def _modules(key: str, value: Any, known: Sequence[str]) -> tuple[str, ...] | None:
    """Parse a list or a string of module names into a tuple in the order of `known`."""
    names = re.findall(r"[^\s,+]+", value.lower()) if isinstance(value, str) else value
    if not isinstance(names, list | tuple):
        raise FieldError(f"{key}={shown(value)} must be a list of {', '.join(known)}.")
    for name in names:
        if name not in known:
            raise FieldError(
                f"{key} has {shown(name)}, which is not known. {suggestion(name, known)}"
            )
    return tuple(name for name in known if name in names) or None


def _recomputed(key: str, value: Any) -> tuple[str, ...] | None:
    return _modules(key, value, RECOMPUTABLE_MODULES)


def _offloaded(key: str, value: Any) -> int | tuple[str, ...] | None:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}|none", value.lower()):
        value = 0 if value.isalpha() else int(value)
    if isinstance(value, str | list | tuple):
        return _modules(key, value, OFFLOADABLE_MODULES)
    layers: int = checked_as(key, value, DepthOrZero)
    return layers or None


@dataclass(frozen=True, kw_only=True)
class Layout(Checked):
    tp: Degree = 1
    pp: Degree = 1
    vpp: Degree = 1
    cp: Degree = 1
    ep: Degree = 1
    etp: Degree = 1
    dp: Degree = 1
    mbs: Batch = 1
    zero: Annotated[int, Range(0, 3)] = 1
    sequence_parallel: bool = False
    recompute: Annotated[str, OneOf(*RECOMPUTE_MODES)] = "none"
    recompute_layers: Depth | None = None  # None: all of them
    offload: Annotated[str, OneOf(*OFFLOAD_MODES)] = rarely_set("none")
    # What recompute=selective runs again. None: core_attn, and with grouped experts layernorm and
    # moe_act as well.
    recompute_modules: Annotated[Any, Parsed(_recomputed)] = rarely_set(None)
    # A count of layers or the names of modules, whose activations wait in host memory.
    activation_offload: Annotated[Any, Parsed(_offloaded)] = rarely_set(None)
    dispatcher: Annotated[str, OneOf(*DISPATCHERS)] = rarely_set("alltoall")
    # One micro-batch's tokens travel to their experts while another micro-batch computes.
    ep_overlap: bool = rarely_set(False)
    cuda_graphs: bool = rarely_set(False)  # of each layer, up to the routing of its tokens
    loss: Annotated[str, OneOf(*LOSSES)] = rarely_set("plain")
    chunk_layers: tuple[tuple[DepthOrZero, ...], ...] | None = None  # [rank][chunk]; None at pp 1
    # The prediction layers stand on the rank before the last, and the last chunk has only the loss.
    mtp_before_loss: bool = rarely_set(False)

    @property
    def name(self) -> str:
        """A unique name, such as `tp2-sp-pp1-dp4-mbs1-zero1`. It omits unused optional axes."""
        degrees = {"vpp": self.vpp, "cp": self.cp, "ep": self.ep, "etp": self.etp}
        words = [f"tp{self.tp}"]
        if self.sequence_parallel:
            words.append("sp")
        words.append(f"pp{self.pp}")
        words += [f"{axis}{degree}" for axis, degree in degrees.items() if degree > 1]
        words += [f"dp{self.dp}", f"mbs{self.mbs}", f"zero{self.zero}"]
        if self.recompute != "none":
            words.append(f"{self.recompute}{self.recompute_layers or ''}")
        words += self.recompute_modules or ()
        if self.offload != "none":
            words.append(f"offload-{self.offload}")
        if isinstance(self.activation_offload, int):
            words.append(f"offload{self.activation_offload}")
        elif self.activation_offload:
            words += ["offload", *self.activation_offload]
        if self.dispatcher != "alltoall":
            words.append(self.dispatcher)
        if self.ep_overlap:
            words.append("overlap")
        if self.cuda_graphs:
            words.append("graphs")
        if self.loss != "plain":
            words.append(f"{self.loss}loss")
        return "-".join(words)


# OmegaConf reads annotations and takes no tuple within a tuple. The field keeps its own type.
Layout.__annotations__["chunk_layers"] = list[list[int]] | None
