"""Conversations for Megatron-Bridge: the job packs them with our code, into Bridge's own format.

Bridge's reader of conversations would cut long ones short, and mask and report otherwise.
"""

import json
from dataclasses import replace
from importlib import resources

from configurator.chats import for_bridge
from configurator.engines.bridge_overrides import NULL, Settings
from configurator.engines.command import JOB_FOLDER, Command, Under
from configurator.engines.shipped_fixes import FIXES_FOLDER
from configurator.recipes.schema import Recipe

DATASET = "local-jsonl"  # the runner's name for a bare GPTSFTDatasetConfig
SETTINGS_FILE = "chats.json"
_PACKAGE = "chat_packing"  # what a job calls its copy of configurator.chats
_NOT_CARRIED = ("checks.py",)
# Of the pretraining dataset, and unknown to this one.
_DROPPED = ("blend", "path_to_cache", "random_seed", "split", "create_attention_mask")


def _alignment(recipe: Recipe) -> int:
    """Return the multiple that conversations are padded to: each cp rank takes two chunks."""
    return 2 * recipe.layout.cp if recipe.layout.cp > 1 else 1


def _prepared(name: str) -> Under:
    return Under(JOB_FOLDER, f"{for_bridge.FOLDER}/{name}")


def dataset_settings(recipe: Recipe) -> Settings:
    """Return Bridge's keys for packed conversations, which override all others."""
    training = recipe.training
    if not training.is_on_chats:
        return {}
    validates = training.validation.share > 0
    files = {"packed_train_data_path": _prepared(for_bridge.TRAINING_FILE)}
    if validates:
        files["packed_val_data_path"] = _prepared(for_bridge.VALIDATION_FILE)
    sizes = {"packed_sequence_size": training.seq, "pad_seq_to_mult": _alignment(recipe)}
    return {
        **{f"dataset.{key}": None for key in _DROPPED},
        "tokenizer.tokenizer_type": "HuggingFaceTokenizer",
        "tokenizer.tokenizer_model": _prepared(for_bridge.TOKENIZER_FOLDER),
        "tokenizer.vocab_size": NULL,
        "dataset.seed": training.seed,
        "dataset.dataset_root": Under(JOB_FOLDER, for_bridge.FOLDER),
        "dataset.enable_offline_packing": True,
        "dataset.offline_packing_specs": sizes | files,
        "dataset.dataset_kwargs": {"pad_to_max_length": True},
        "dataset.do_validation": validates,
        "dataset.do_test": False,
        # The usual sampler draws whole batches of one size. Unsharded, this one ignores dp too.
        "dataset.dataloader_type": "cyclic" if training.batch_grows else None,
        "dataset.data_sharding": False if training.batch_grows else None,
    }


def with_packed_chats(command: Command, recipe: Recipe) -> Command:
    """Add the step that writes the files of `dataset_settings`, if the job needs it."""
    training = recipe.training
    if not training.is_on_chats:
        return command
    settings = for_bridge.Settings(
        sources=[(source.path, source.weight) for source in training.data],
        tokenizer=training.tokenizer,
        vocab=recipe.model.vocab,
        seq=training.seq,
        seed=training.seed,
        validation_share=training.validation.share,
        alignment=_alignment(recipe),
        gbs=training.gbs,
        samples=training.samples_after(training.steps),
        trunk_samples=training.samples_after(training.trunk_steps),
        cache=training.data_cache,
    )
    files = {SETTINGS_FILE: json.dumps(settings._asdict(), indent=2) + "\n"}
    for file in sorted(resources.files("configurator.chats").iterdir(), key=lambda x: x.name):
        if file.name.endswith(".py") and file.name not in _NOT_CARRIED:
            files[f"{FIXES_FOLDER}/{_PACKAGE}/{file.name}"] = file.read_text(encoding="utf-8")
    step = ("python3", "-m", f"{_PACKAGE}.for_bridge", Under(JOB_FOLDER, SETTINGS_FILE))
    return replace(
        command, files={**command.files, **files}, preparations=(*command.preparations, step)
    )
