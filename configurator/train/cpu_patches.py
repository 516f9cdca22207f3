"""Every patch that megatron-core needs to run on a CPU. None is ever applied on a GPU."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo
from torch.utils import _device

CPU = torch.device("cpu")


def apply() -> None:
    """Patch torch and megatron. Call it once, before anything from megatron is imported."""
    _stand_in_for_cuda()
    _keep_rope_on_cpu()
    _list_split_sizes()
    _allow_uneven_parts()
    _copy_recomputed_outputs()
    torch._dynamo.config.disable = True  # compiling the bias fusions takes 20 s


def _replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _Finished:
    """A stream or an event: on a CPU, whatever it could wait for is done."""

    __init__ = wait_stream = wait_event = synchronize = record = wait = _nothing

    def record_event(self) -> "_Finished":
        return self


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = CPU
        kwargs.pop("pin_memory", None)  # a CPU build has no pinned memory
        return factory(*args, **kwargs)

    return make


def _stand_in_for_cuda() -> None:
    generator, real_type = torch.default_generator, torch.Tensor.type

    def set_state(state: torch.Tensor, *_: Any, **__: Any) -> None:
        generator.set_state(state)

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    _replace(
        torch.cuda,
        current_device=lambda: CPU,  # passed as `device=` everywhere
        synchronize=_nothing,
        is_current_stream_capturing=lambda: False,
        # The expert dispatcher copies on a stream of its own.
        Stream=_Finished,
        Event=_Finished,
        current_stream=_Finished,
        default_stream=_Finished,
        stream=contextlib.nullcontext,
        # Megatron's tracker swaps the device's random state; the CPU's takes that part.
        manual_seed=generator.manual_seed,
        get_rng_state=lambda *_, **__: generator.get_state(),
        set_rng_state=set_state,
    )
    # The schedule that overlaps the experts' traffic names its steps and keeps their tensors alive.
    _replace(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)
    _replace(torch.Tensor, record_stream=_nothing)
    _replace(torch.cuda.random, get_rng_state=torch.cuda.get_rng_state)
    # The optimizer and gradient clipping compare `type()` with the names of CUDA types.
    _replace(torch.Tensor, cuda=lambda tensor, *_, **__: tensor, type=cuda_type)
    # The optimizer, schedules and masks say device="cuda". `with torch.device(...)` knows the
    # factories by identity, so its cache is filled before they are wrapped.
    _device._device_constructors()
    names = ("tensor", "zeros", "ones", "empty", "empty_like")
    _replace(torch, **{name: _on_cpu(getattr(torch, name)) for name in names})

    from megatron.core.tensor_parallel import random

    _replace(random, _set_cuda_rng_state=set_state)
    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # it finds the two states alike


def _keep_rope_on_cpu() -> None:
    """Give RoPE's module a torch with one device: from 0.21 on it spells out CUDA's."""
    from megatron.core.models.common.embeddings import rotary_pos_embedding

    _replace(
        rotary_pos_embedding, torch=SimpleNamespace(**vars(torch) | {"device": lambda *_: CPU})
    )


def _copy_recomputed_outputs() -> None:
    """Copy recomputed outputs into place, as 0.16 does. Later releases compile C++ for it."""
    from megatron.core.tensor_parallel import CheckpointWithoutOutput

    def copy(discarded: torch.Tensor, recomputed: torch.Tensor) -> None:
        target, source = discarded.untyped_storage(), recomputed.untyped_storage()
        target.resize_(source.size())
        target.copy_(source)

    _replace(sys.modules[CheckpointWithoutOutput.__module__], _get_share_storage=lambda: copy)


def _list_split_sizes() -> None:
    real_all_to_all = torch.distributed.all_to_all_single

    def all_to_all(output: Any, source: Any, *sizes: Any, **kwargs: Any) -> Any:
        """Pass split sizes as lists, which Megatron does only for tensors on a GPU."""

        def listed(value: Any) -> Any:
            return value.tolist() if torch.is_tensor(value) else value

        options = {name: listed(value) for name, value in kwargs.items()}
        return real_all_to_all(output, source, *map(listed, sizes), **options)

    _replace(torch.distributed, all_to_all_single=all_to_all)


def _allow_uneven_parts() -> None:
    """Let gloo gather and scatter unequal parts, as the ranks that share an expert need."""
    dist = torch.distributed
    real_all_gather, real_reduce_scatter = dist.all_gather, dist.reduce_scatter

    def is_even(parts: list[torch.Tensor]) -> bool:
        return len({part.shape for part in parts}) == 1

    def all_gather(
        parts: list[torch.Tensor], own: Any, group: Any = None, *rest: Any, **kwargs: Any
    ) -> Any:
        if is_even(parts):
            return real_all_gather(parts, own, group, *rest, **kwargs)
        parts[dist.get_rank(group)].copy_(own)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)
        return None

    def reduce_scatter(own: Any, parts: list[torch.Tensor], **kwargs: Any) -> Any:
        if is_even(parts):
            return real_reduce_scatter(own, parts, **kwargs)
        whole = torch.cat(parts)
        dist.all_reduce(whole, **kwargs)
        summed = torch.split(whole, [len(part) for part in parts])
        own.copy_(summed[dist.get_rank(kwargs.get("group"))])
        return None

    _replace(dist, all_gather=all_gather, reduce_scatter=reduce_scatter)
