"""What LoRA adapts, in Megatron-Bridge's names, and its defaults."""

# Those of Bridge's own recipes (`_peft_common`).
USUAL_LORA_RANK = 32
USUAL_LORA_TARGETS = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
