"""Peak bytes of tensors while real transformers, DeepSpeed and DDP take a step, as one of 8 ranks.

Reads a JSON list of cases, and writes a peak for each. The other ranks are torch's fake ones.
"""

import json
import os
import sys
import weakref
from pathlib import Path

import deepspeed
import torch
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

RANKS = 8
SHRINK = 1000  # DeepSpeed's buckets, to suit the models


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    self.now += storage.nbytes()
                    weakref.finalize(storage, self.freed, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def freed(self, key):
        self.now -= self.sizes.pop(key)


def built(case):
    config = transformers.AutoConfig.for_model(**case["config"])
    config.use_cache = False
    name = config.architectures[0].replace("ForPreTraining", "ForMaskedLM")
    model = getattr(transformers, name)(config).train()
    if case["recompute"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def deepspeed_step(case, batch):
    config = case["deepspeed"]
    zero = config["zero_optimization"]
    for key in (key for key in zero if key.endswith(("_size", "_parameters", "_distance"))):
        zero[key] //= SHRINK
    if zero["stage"] == 3:
        zero["stage3_param_persistence_threshold"] = 100_000 // SHRINK
    config["optimizer"]["params"] |= {"torch_adam": True, "fused": True}  # in place, as on a GPU
    model = built(case)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[
        0
    ]

    def step():
        for _ in range(config["gradient_accumulation_steps"]):
            engine.backward(engine(**batch).loss)
            engine.step()

    return step


def ddp_step(case, batch):
    """What Lightning's DDPStrategy does with bf16-mixed. DDP's buckets are the gradients."""
    model = built(case)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return step


def peak_bytes(case):
    batch = {name: torch.randint(100, shape) for name, shape in case["batch"].items()}
    with LiveBytes() as live:
        step = (deepspeed_step if case["deepspeed"] else ddp_step)(case, batch)
        step()
        live.peak = 0
        step()
    return live.peak


if __name__ == "__main__":
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(RANKS)}
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    deepspeed.init_distributed("fake", auto_mpi_discovery=False)
    cases, peaks = map(Path, sys.argv[1:])
    peaks.write_text(json.dumps([peak_bytes(case) for case in json.loads(cases.read_text())]))
