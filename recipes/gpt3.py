"""GPT-3. Shapes are NVIDIA NeMo's; batches and the schedule follow the GPT-3 paper."""

from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, Family, Size

BIASES = {"qkv_bias": True, "attention_out_bias": True, "ffn_bias": True}

FAMILY = Family(
    name="gpt3",
    block={
        "vocab": 50257,
        "max_positions": 2048,
        "tied": True,
        "activation": "gelu",
        "norm": "layernorm",
        "position": "learned",
        "dropout": 0.1,
        **BIASES,
    },
    training={
        "seq": 2048,
        "gbs": 1024,
        "tokens": 300 * 10**9,
        "tokenizer": "openai-community/gpt2",
    },
    rows={
        "gpt3_tiny": Size(4, 64, 4, 4, 256, 1e-3, TINY_MODEL, TINY_TRAINING),
        "gpt3_126m": Size(12, 768, 12, 12, 3072, 6e-4, {}, {"gbs": 256}),
        "gpt3_5b": Size(24, 4096, 32, 32, 16384, 1.2e-4, {"init_std": 0.01}),
        "gpt3_7b": Size(32, 4096, 32, 32, 16384, 1.2e-4, {"init_std": 0.01}),
        "gpt3_20b": Size(44, 6144, 48, 48, 24576, 1e-4, {"init_std": 0.008}),
        "gpt3_40b": Size(48, 8192, 64, 64, 32768, 0.8e-4, {"init_std": 0.007}, {"gbs": 1536}),
        "gpt3_175b": Size(96, 12288, 96, 96, 49152, 0.6e-4, {"init_std": 0.006}, {"gbs": 1536}),
    },
    template="gpt3_7b",
    published_sizes={7: "gpt3_7b", 20: "gpt3_20b", 40: "gpt3_40b", 175: "gpt3_175b"},
)
pretrain_recipe = FAMILY.pretrain_recipe
