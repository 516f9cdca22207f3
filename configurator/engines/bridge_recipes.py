"""Bare recipes for Megatron-Bridge's providers, added to Bridge's own before its runner starts.

    python -m bridge_recipes RUNNER --recipe bare_gemma3_pretrain_config KEY=VALUE ...

Overrides cannot choose a provider's layers, and Bridge's recipes that do so fetch a shape from the
hub. Each recipe here is Bridge's vanilla one with another of Bridge's providers, and no shape.
A job carries this file, so it needs nothing but the standard library and Bridge.
"""

import functools
import importlib
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

VANILLA_RECIPE = "vanilla_gpt_pretrain_1gpu_h100_bf16_config"
_BRIDGE, _CORE = "megatron.bridge.models", "megatron.core.models.gpt"
_GPT, _LATENT = "gpt_provider.GPTModelProvider", "mla_provider.MLAModelProvider"


def _of_bridge(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"{_BRIDGE}.{module}"), attribute)


def _with_mixed_layers(provider: str) -> Any:
    """Return a provider that builds each layer by its own kind, dense or with experts."""
    block_spec = importlib.import_module(f"{_CORE}.gpt_layer_specs").get_gpt_decoder_block_spec
    spec = functools.partial(block_spec, use_transformer_engine=True)
    return _of_bridge(provider)(transformer_layer_spec=spec)


def _with_attention_variant(provider: str) -> Any:
    """Return a provider that also builds the gated delta net and sparse attention."""
    variants = importlib.import_module(f"{_CORE}.experimental_attention_variant_module_specs")
    gpt_specs: Any = importlib.import_module(f"{_CORE}.gpt_layer_specs")
    stock = gpt_specs.get_gpt_decoder_layer_specs

    def layer_specs(config: Any, *arguments: Any, **options: Any) -> Any:
        if not config.experimental_attention_variant:
            return stock(config, *arguments, **options)
        return variants.get_transformer_layer_with_experimental_attention_variant_spec(config)

    # In a chunk without layers, Bridge takes the prediction layer's spec from this function, and
    # the stock one refuses the variants.
    gpt_specs.get_gpt_decoder_layer_specs = layer_specs
    spec = variants.get_transformer_block_with_experimental_attention_variant_spec
    return _of_bridge(provider)(transformer_layer_spec=spec)


def _with_whole_qk_norm() -> Any:
    spec = _of_bridge("minimax_m2.minimax_m2_provider.minimax_m2_layer_spec")
    return _of_bridge(_GPT)(transformer_layer_spec=spec)


def _pass_epsilon_to_output_norms() -> None:
    """Give the norms after attention and the FFN the model's epsilon. Bridge leaves them 1e-5."""
    layers: Any = importlib.import_module(f"{_BRIDGE}.common.te_layers")
    stock = layers.TENorm

    def norm(config: Any, hidden_size: int, **_: Any) -> Any:
        return stock(config, hidden_size, eps=config.layernorm_epsilon)

    layers.TENorm = norm


def _gemma2() -> Any:
    if not hasattr(importlib.import_module(f"{_BRIDGE}.gemma"), "Gemma2ModelProvider"):
        raise ImportError(
            "This Megatron-Bridge has no layers with soft caps: 0.8.0 removed Gemma 2's provider. "
            "Run the job on Megatron-Bridge 0.6 or 0.7."
        )
    _pass_epsilon_to_output_norms()
    return _of_bridge("gemma.Gemma2ModelProvider")()


def _gemma3() -> Any:
    _pass_epsilon_to_output_norms()
    return _of_bridge("gemma.gemma3_provider.Gemma3ModelProvider")()


PROVIDERS: dict[str, Callable[[], Any]] = {
    "mixed": lambda: _with_mixed_layers(_GPT),
    "latent": lambda: _with_mixed_layers(_LATENT),
    "variant": lambda: _with_attention_variant(_GPT),
    "latent_variant": lambda: _with_attention_variant(_LATENT),
    "hybrid": lambda: _of_bridge("hybrid.hybrid_provider.HybridModelProvider")(),
    "whole_qk_norm": _with_whole_qk_norm,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
}


def recipe_name(provider: str) -> str:
    return f"bare_{provider}_pretrain_config"


def add_recipes() -> None:
    """Put the recipes where the runner looks for Bridge's own."""
    recipes = importlib.import_module("megatron.bridge.recipes")

    def bare_recipe(provider: str) -> Any:
        config = getattr(recipes, VANILLA_RECIPE)()
        config.model = PROVIDERS[provider]()
        return config

    for provider in PROVIDERS:
        setattr(recipes, recipe_name(provider), functools.partial(bare_recipe, provider))


def main() -> None:
    """Run the script of the first argument as `python SCRIPT ...` would."""
    del sys.argv[0]
    script = Path(sys.argv[0]).absolute()  # the runner changes its folder
    if Path(sys.path[0]) == Path.cwd():  # where `python -m` looks first
        del sys.path[0]
    sys.path.insert(0, str(script.resolve().parent))
    add_recipes()
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
