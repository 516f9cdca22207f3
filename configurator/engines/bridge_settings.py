"""A recipe in the keys of Megatron-Bridge's `ConfigContainer`.

Bridge has the bare defaults of megatron-core's dataclasses and those of its base recipe, not those
of Megatron-LM's parser. So beside the table's settings, some are undone or turned on here.
"""

from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from configurator.engines.bridge_data import dataset_settings
from configurator.engines.bridge_features import feature_settings
from configurator.engines.bridge_finetuning import finetuning_settings
from configurator.engines.bridge_overrides import NULL, PythonObject, Settings, path_from_launch
from configurator.engines.bridge_providers import base_of
from configurator.engines.command import Under
from configurator.engines.initial_weights import WEIGHTS, starts_from_weights
from configurator.engines.megatron_data import cannot_be_hub_name, checkpoint_folder, corpus_prefix
from configurator.engines.megatron_schedule import schedule_overrides
from configurator.errors import shown
from configurator.files.reading import path_exists
from configurator.megatron.setting import TRANSFORMER, Config, Setting
from configurator.megatron.settings import PLANNED, RUN, megatron_config
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import Recipe

_BACKENDS = ("flash", "fused", "unfused")
_BACKEND_ENUM = "megatron.core.transformer.enums.AttnBackend"
# Values that Bridge spells otherwise.
_SPELLINGS: dict[str, dict[str, Any]] = {
    "activation_func": {"gelu_tanh": "fast_gelu", "relu2": "squared_relu"},
    # It reads a word as an enum or a dtype only where one already is.
    "attention_backend": {x: PythonObject(f"{_BACKEND_ENUM}.{x}") for x in _BACKENDS},
    "megatron_fsdp_main_grads_dtype": {"fp32": PythonObject("torch.float32")},
}


def _in_sections(rows: Iterable[Setting], config: Config) -> Settings:
    keys = {}
    for row in rows:
        value = config[row.field]
        value = _SPELLINGS[row.field].get(value, value) if row.field in _SPELLINGS else value
        for section in row.sections.replace(TRANSFORMER, "model").split():
            keys[f"{section}.{row.field}"] = value
    return keys


def attention_environment(recipe: Recipe) -> dict[str, str]:
    """Return the variables that megatron-core would set for Transformer Engine's backend."""
    chosen = kernels_of(recipe).attention
    return {f"NVTE_{backend.upper()}_ATTN": str(int(backend == chosen)) for backend in _BACKENDS}


def planned_settings(recipe: Recipe) -> Settings:
    """Return the keys that the estimate depends on."""
    # Loss scaling finds its scale by overflowing, and these checks would end the job there.
    checks_for_nan = False if recipe.training.precision == "fp16" else None
    config = megatron_config(recipe)
    return {
        **_in_sections(PLANNED, config),
        "model.persist_layer_norm": True,
        # The provider of latent attention has these two off, unlike the others.
        "model.gradient_accumulation_fusion": config["gradient_accumulation_fusion"] is not False,
        "model.deallocate_pipeline_outputs": True,
        # A preset would overwrite the table's keys, and none has fp32 weights or bf16 gradients.
        "mixed_precision": NULL,
        "ddp.check_for_nan_in_grad": checks_for_nan,
        "rerun_state_machine.check_for_nan_in_loss": checks_for_nan,
        **base_of(recipe.model).settings(recipe),
        **finetuning_settings(recipe),
    }


def _tokenizer_name(recipe: Recipe) -> str:
    return (recipe.training.data and recipe.training.tokenizer) or ""


def _is_tokenizer_path(recipe: Recipe) -> bool:
    """Return whether the tokenizer is a path, and not a name on the Hugging Face hub.

    It does not look at the disk, so that every machine writes the same job.
    """
    name, init = _tokenizer_name(recipe), recipe.training.init
    if name and init and PurePosixPath(name) == PurePosixPath(init):
        return True
    return cannot_be_hub_name(name)


def tokenizer_warnings(recipe: Recipe) -> list[str]:
    """Warn if a local tokenizer folder has a name that Bridge would look up on the hub."""
    name = _tokenizer_name(recipe)
    is_found = recipe.training.is_on_chats or _is_tokenizer_path(recipe) or name.startswith("/")
    if is_found or name.startswith("~") or not path_exists(name):  # `data_warnings` names a ~
        return []
    return [
        f"Megatron-Bridge starts in its checkout, and would look for the tokenizer {shown(name)} "
        f"on the hub. For the folder here, set tokenizer={shown(f'./{name}', 200)}."
    ]


def _tokenizer(recipe: Recipe) -> Settings:
    name = _tokenizer_name(recipe)
    wordpiece, sentencepiece = name.endswith(".txt"), name.endswith(".model")
    kind = "HuggingFaceTokenizer" if name else "NullTokenizer"
    if wordpiece or sentencepiece:
        kind = "BertWordPieceLowerCase" if wordpiece else "SentencePieceTokenizer"
    place = path_from_launch(name) if _is_tokenizer_path(recipe) else name or None
    return {
        "tokenizer.tokenizer_type": kind,
        "tokenizer.tokenizer_model": None if wordpiece else place,
        "tokenizer.vocab_file": place if wordpiece else None,
        # Bridge's NullTokenizer adds no entry.
        "tokenizer.vocab_size": NULL if name else recipe.model.vocab,
    }


def _data_and_checkpoints(recipe: Recipe) -> Settings:
    training = recipe.training
    prefixes = [path_from_launch(corpus_prefix(corpus.path)) for corpus in training.data]
    weights = [corpus.weight for corpus in training.data] if len(prefixes) > 1 else NULL
    folder = checkpoint_folder(recipe)
    checkpoints = folder if isinstance(folder, Under) else path_from_launch(folder)
    cache = training.data_cache
    return {
        "dataset.blend": [prefixes, weights] if prefixes else None,
        "dataset.path_to_cache": path_from_launch(cache) if cache else None,
        "checkpoint.save": checkpoints if training.checkpoints.save else NULL,
        "checkpoint.load": checkpoints,
        "checkpoint.pretrained_checkpoint": WEIGHTS if starts_from_weights(recipe) else None,
        # torchrun signals a rank's whole process group, and a dead loader would end the rank.
        "train.exit_signal_handler_for_dataloader": True,
        "logger.tensorboard_dir": NULL,  # the base would write into the checkout
    }


def settings(recipe: Recipe) -> Settings:
    return {
        **planned_settings(recipe),
        **_in_sections(RUN, megatron_config(recipe)),
        **feature_settings(recipe),
        **_tokenizer(recipe),
        **_data_and_checkpoints(recipe),
        **schedule_overrides(recipe),
        **dataset_settings(recipe),
    }
