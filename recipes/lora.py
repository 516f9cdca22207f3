"""What LoRA adapts, in Megatron-Bridge's names, and its defaults."""

# Those of Bridge's own recipes (`_peft_common`).
USUAL_LORA_RANK = 32
LORA_ALPHA = 32
USUAL_LORA_TARGETS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
# Its recipes add these for the models that have them: GLM-5, Moonlight, Nemotron 3 and Qwen3.5.
DEFAULT_TARGETS = (
    *USUAL_LORA_TARGETS,
    *("linear_q_proj", "linear_q_down_proj", "linear_q_up_proj"),
    *("linear_kv_down_proj", "linear_kv_up_proj"),
    *("in_proj", "out_proj"),
)
KNOWN_TARGETS = (*DEFAULT_TARGETS, "fc1_latent_proj", "fc2_latent_proj")
# The last GEMMs of attention and of an FFN.
OUTPUT_TARGETS = ("linear_proj", "linear_fc2")
# A target can name one kind of FFN, as in shared_experts.linear_fc1. Bridge needs a pattern for it,
# in which a dot matches any character: *.experts.linear_fc1 would take the shared experts too.
FFN_PATTERNS = {"mlp": "*.mlp", "experts": "*.mlp.experts*", "shared_experts": "*.shared_experts"}
# The targets that may hold a Hugging Face module's weight.
HUGGING_FACE_NAMES = {
    "q_proj": ("linear_qkv", "linear_q_proj", "linear_q_up_proj"),
    **dict.fromkeys(("k_proj", "v_proj", "qkv_proj"), ("linear_qkv", "linear_kv_up_proj")),
    "o_proj": ("linear_proj",),
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj"), ("linear_fc1",)),
    "down_proj": ("linear_fc2",),
    "q_a_proj": ("linear_q_down_proj",),
    "q_b_proj": ("linear_q_up_proj",),
    "kv_a_proj_with_mqa": ("linear_kv_down_proj",),
    "kv_b_proj": ("linear_kv_up_proj",),
}
