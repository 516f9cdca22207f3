"""What LoRA adapts, in Megatron-Bridge's names, and its defaults."""

# Those of Bridge's own recipes (`_peft_common`).
USUAL_LORA_RANK = 32
LORA_ALPHA = 32
USUAL_LORA_TARGETS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
# Its recipes add these for the models that have them: GLM-5, Moonlight, Nemotron 3 and Qwen3.5.
LATENT_TARGETS = (
    *("linear_q_proj", "linear_q_down_proj", "linear_q_up_proj"),
    *("linear_kv_down_proj", "linear_kv_up_proj"),
)
RECURRENT_TARGETS = ("in_proj", "out_proj")
DEFAULT_TARGETS = (*USUAL_LORA_TARGETS, *LATENT_TARGETS, *RECURRENT_TARGETS)
