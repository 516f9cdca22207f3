"""Probes that put Bridge's own LoRA on the model of a validated job. They run in worker.py."""

import tempfile
from unittest import mock

import torch
from megatron.bridge.peft import utils
from megatron.bridge.peft.adapter_wrapper import AdapterWrapper
from megatron.bridge.training.utils.checkpoint_utils import read_run_config
from megatron.core.models.common.embeddings import language_model_embedding

from configurator.train import lora_fixes, megatron_fixes
from tests.support.real_bridge.built_models import built_chunks, on_each_stage
from tests.support.real_megatron.stand_ins import TRANSFORMER_ENGINE


def _adapt(config, chunks):
    with (
        mock.patch.object(utils, "version", lambda _: TRANSFORMER_ENGINE),
        mock.patch.object(utils.ParallelLinearAdapter, "_synchronize_shared_expert_parameters"),
    ):
        return config.peft(chunks, training=True)


def stage_adapters(config, request):
    """Return what the first rank of each stage trains, and facts about the adapted modules."""

    def describe(chunks):
        chunks = _adapt(config, chunks)
        modules = [pair for chunk in chunks for pair in chunk.named_modules()]
        wrappers = [(name, x) for name, x in modules if isinstance(x, AdapterWrapper)]
        return {
            "trained": sum(x.numel() for y in chunks for x in y.parameters() if x.requires_grad),
            "adapted": [name for name, _ in wrappers],
            "before_norm": [name for name, x in wrappers if hasattr(x.to_wrap, "post_layernorm")],
            "can_delay_gradients": any(hasattr(x, "backward_dw") for _, x in wrappers),
        }

    return on_each_stage(config.model, int(request["env"]["WORLD_SIZE"]), describe)


def stored_settings(config, _):
    """Return the LoRA of a checkpoint's run_config.yaml, from which Bridge's exports rebuild it."""
    with tempfile.NamedTemporaryFile(suffix=".yaml") as file:
        config.to_yaml(file.name)
        return read_run_config(file.name)["peft"]


def _without_gradient(config):
    """Return the adapters that one backward pass does not reach."""
    in_fp32 = {"params_dtype": torch.float32, "bf16": False}
    with built_chunks(config.model, 1, 0, **in_fp32) as chunks:
        (model,) = _adapt(config, chunks)
        for weight in model.parameters():
            torch.nn.init.normal_(weight, std=0.1)
        tokens = torch.arange(config.model.seq_length)[None]
        loss = model(tokens, tokens, None).square().mean()
        if loss.requires_grad:
            loss.backward()
        return [name for name, x in model.named_parameters() if x.requires_grad and x.grad is None]


def unreached_adapters(config, _):
    """Return them as Bridge is, and with the fix that our jobs carry."""
    stock, embedding = _without_gradient(config), language_model_embedding.LanguageModelEmbedding
    with mock.patch.object(embedding, "forward", embedding.forward):
        fix = lora_fixes.FIXES[language_model_embedding.__name__]
        fix(language_model_embedding, megatron_fixes._wrap)
        return {"stock": stock, "fixed": _without_gradient(config)}
