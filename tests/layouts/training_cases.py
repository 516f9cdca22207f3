"""For each rule of Muon and of a growing batch: a recipe, a legal layout and an illegal one."""

from configurator.recipes.schema import Optimizer
from tests.support.real_megatron.jobs import job

MUON = {"optimizer": Optimizer(name="muon")}
LLAMA = job("llama3_8b", 16, **MUON)
GROWING = job("llama3_8b", gbs=64, batch_schedule=((0, 32), (10**9, 64)))

TRAINING_CASES = {
    "cuda_graphs_batch": (GROWING, {"cuda_graphs": False}, {"cuda_graphs": True}),
    "muon_fsdp": (LLAMA, {"zero": 1}, {"zero": 2}),
    "muon_offload": (LLAMA, {"zero": 1}, {"zero": 1, "offload": "optimizer"}),
    "muon_fp32": (job("llama_tiny", precision="fp32", **MUON), {"zero": 0}, {"zero": 1}),
    "muon_kv_heads": (LLAMA, {"tp": 8}, {"tp": 16}),
}
