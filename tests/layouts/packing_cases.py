"""For each rule of packed conversations: a recipe, a legal layout and one that breaks the rule."""

from tests.support.real_megatron.jobs import job, on

OURS = {"mode": "sft", "engine": "megatron-core"}
EXPERTS = on("0.21", job("mixtral_8x7b", 16, **OURS))
PREDICTING = on("0.21", job("mixtral_8x7b", model={"mtp_layers": 1}, **OURS))
ON_BRIDGE = job("llama3_8b", mode="sft", engine="bridge")
OVERLAP, HYBRIDEP = {"ep": 8, "ep_overlap": True}, {"ep": 8, "dispatcher": "hybridep"}

PACKING_CASES = {
    "packs_overlap_prediction": (PREDICTING, {"ep": 8}, OVERLAP),
    "packs_overlap_recompute": (EXPERTS, OVERLAP, OVERLAP | {"recompute": "full"}),
    "packs_hybridep": (EXPERTS, HYBRIDEP, HYBRIDEP | {"cp": 2}),
    "packs_zero": (job("llama3_8b", **OURS), {"zero": 1}, {"zero": 3}),
    "packs_micro_batch": (ON_BRIDGE, {"mbs": 1}, {"mbs": 2}),
    "packs_graphs": (ON_BRIDGE, {"cuda_graphs": False}, {"cuda_graphs": True}),
}
