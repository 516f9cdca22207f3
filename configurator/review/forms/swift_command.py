"""ms-swift's `megatron sft` and `megatron pt`, with the flags of its releases 3.4 to 4.5.

Most flags are megatron-core's fields or Megatron-LM's flags, with underscores and a value. The
defaults are those of `MegatronArguments` in 4.5.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from configurator.errors import InputError, shown
from configurator.megatron.known_flags import flags_of_any_release
from configurator.recipes.family import Preset
from configurator.review.flags import Unmodelled, how_to_give
from configurator.review.forms.form import FRAMEWORK, Entry, Fields, Form, whole
from configurator.review.forms.spelling import Spelling, field_of, turns_on
from configurator.review.forms.swift_model import Shape, refuse_multimodal, shape_of
from configurator.review.forms.translation import VPP, translated
from configurator.review.imported import unknown_values
from configurator.shell.launch_line import Launched, Unresolved, Word, text_of

Count = int | Unresolved | None

_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_DEFAULTS = {
    "micro_batch_size": 1,
    "global_batch_size": 16,
    "recompute_granularity": "selective",
    "attention_backend": "flash",
    "use_distributed_optimizer": True,
    "expert_tensor_parallel_size": 1,
    "moe_token_dispatcher_type": "alltoall",
    "moe_grouped_gemm": True,
    "moe_router_dtype": "fp32",
    "data_parallel_sharding_strategy": "optim_grads_params",
    "apply_rope_fusion": False,
    "calculate_per_token_loss": True,
    "hidden_dropout": 0.0,
    "lr": 1e-5,
    "lr_decay_style": "cosine",
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "seed": 42,
}
_OF_RELEASE_3 = {"load", "save", "max_epochs", "save_interval", "train_type"}
_MODEL_KEYS = ("model", "mcore_model", "load")
# Flags on data, checkpoints, evaluation and logs.
_WITHOUT_EFFECT = re.compile(
    r".*dataset.*|dataloader_.*|(no_)?(save|load)(_.*)?|(.*_)?(ckpt|eval|wandb|swanlab|tensorboard)(_.*)?"
    r"|logging_.*|async_save|modules_to_save|distrib_optim_.*|no_log_.*"
    r"|log_.*|output_dir|add_version|report_to|model_(name|author|type|revision)|use_hf|hub_token"
    r"|system|template|agent_template|loss_scale|truncation_strategy|columns|strict|streaming"
    r"|(max|num_train)_epochs|num_workers|finetune|check_model|merge_lora|max_shard_size|data_seed"
    r"|packing_(num_proc|strategy)|lazy_tokenize|padding_(free|side)|mlp_padding_free|manual_gc.*"
    r"|group_by_length|ddp_(timeout|backend)|distributed_(timeout_minutes|backend)|no_initialization"
    r"|.*data_sharding|.*thinking.*|response_prefix|use_chat_template|enable_(dft|channel)_loss"
    r"|freeze_(vit|aligner|llm)|vit_.*|aligner_lr|lora_.*|target_(modules|regex)|use_rslora"
    r"|metric_for_best_model|greater_is_better|lr_(warmup|decay_iters|wsd).*|download_mode"
    r"|create_checkpoint_symlink|nccl_comm_warmup|shuffle_buffer_size|.*_dataloader_shuffle"
    r"|exit_on_missing_checkpoint|ignore_args_error|use_flash_attn|max_pixels|attn_impl"
)
# The settings that a proposed change may need, and that ms-swift has no flag for.
_LACKING = re.compile(
    r"cuda_graph.*|offload_modules|fine_grained.*|cpu_offloading.*|overlap_(moe|cpu).*|moe_flex.*"
    r"|delay_wgrad_compute|ckpt_format|transformer_impl"
)


def _value(words: Sequence[Word]) -> Any:
    if len(words) != 1:
        return list(words) or True
    word = words[0]
    if isinstance(word, Unresolved):
        return word
    return int(word) if re.fullmatch(r"\d{1,18}", word) else _TRUTHS.get(word.lower(), word)


def _given(words: Sequence[Word]) -> dict[str, Any]:
    """Return the flags by name. An unresolved word in no flag's place may hold more of them."""
    values: dict[str, list[Word]] = {}
    current: list[Word] | None = None
    for word in words:
        if flag := _FLAG.fullmatch(text_of(word)):
            current = values[flag[1].replace("-", "_")] = []
            if flag[2] is not None:
                current.append(flag[2] if isinstance(word, str) else word._replace(text=flag[2]))
        elif isinstance(word, Unresolved) and current != [] and re.fullmatch(r"\$[^/]*", word.text):
            raise unknown_values([f"flags may be in {how_to_give(word)}"])
        elif current is None:
            raise InputError(f"its settings are in {shown(word)}. Write them out as flags.")
        else:
            current.append(word)
    return {name: _value(items) for name, items in values.items()}


def _by_field(fields: Fields) -> None:
    """Rename the flags that ms-swift 3 took from Megatron-LM, such as --no_rope_fusion."""
    for name, (key, value) in list(fields.entries.items()):
        known = flags_of_any_release().get(f"--{name.replace('_', '-')}")
        if known and field_of(known.flag) != name and name != "vocab_size":
            fields.drop(name)
            is_inverted = known.takes == "0" and not turns_on(known.flag)
            value = not value if is_inverted and isinstance(value, bool) else value
            fields.set(field_of(known.flag), value, "" if is_inverted else key)


def _refuse_other_jobs(fields: Fields) -> None:
    found = {}
    for name in ("tuner_type", "train_type"):
        if fields.take(name, "full") != "full":
            found["LoRA and other adapters in ms-swift"] = f"--{name}"
    for name in ("adapters", "mcore_adapter", "adapter_load"):
        if fields.peek(name):
            found["LoRA and other adapters in ms-swift"] = f"--{name}"
    if (task := fields.take("task_type", "causal_lm")) != "causal_lm" or fields.peek("num_labels"):
        found["a head other than the language model's"] = f"--task_type {task}"
    for name in ("freeze_parameters", "freeze_parameters_regex", "freeze_parameters_ratio"):
        if fields.peek(name) not in (None, 0, "0.0"):
            found["frozen layers"] = f"--{name}"
    if found:
        raise Unmodelled.of(found)


def _add_extra_kwargs(fields: Fields) -> None:
    name = "megatron_extra_kwargs"
    try:
        extra = json.loads(str(fields.get(name, "{}")))
    except ValueError:  # the name of a file, which stays unread
        return
    if isinstance(extra, dict):
        fields.drop(name)
        fields.add(f"--{name} ", extra)


def _precision(fields: Fields) -> None:
    """Without a choice, it is the type of the model's weights, which is nearly always bf16."""
    dtype = fields.take("torch_dtype", "bfloat16")
    fp16 = fields.get("fp16", dtype != "bfloat16" and not fields.get("bf16"))
    fields.set("bf16", fields.get("bf16", not fp16))
    fields.set("fp16", fp16)
    fields.set("grad_reduce_in_fp32", bool(not fp16 and fields.get("main_grads_dtype") != "bf16"))


def _length(fields: Fields) -> str:
    """Set the sequence length, and return its flag if samples may be shorter."""
    names = [x for x in ("packing_length", "seq_length", "max_length") if x in fields.entries]
    if names:
        fields.entries["seq_length"] = fields.entries[names[0]]
    fields.drop("packing_length", "max_length")
    return "" if fields.take("packing") else fields.key("seq_length") or "--max_length"


def _size(launched: Launched, variables: Mapping[str, str]) -> tuple[Count, Count]:
    """Return the nodes and the GPUs of each. A cluster may set the variables for the script."""
    nodes, per_node = launched.nodes, launched.gpus_per_node
    if "NNODES" in variables:
        nodes = whole("NNODES", variables["NNODES"])
    if "NPROC_PER_NODE" in variables:
        per_node = whole("NPROC_PER_NODE", variables["NPROC_PER_NODE"])
    if per_node is None and launched.env.get("CUDA_VISIBLE_DEVICES", "").isdecimal():
        per_node = 1
    return nodes, per_node


def _key_of(name: str) -> str | None:
    return None if _LACKING.fullmatch(name) else f"--{name}"


def _source(given: Mapping[str, Any]) -> Entry | None:
    """Return the flag that names the model."""
    for name in (name for name in _MODEL_KEYS if name in given):
        value = given[name]
        return Entry(f"--{name}", value if isinstance(value, Unresolved) else str(value))
    return None


def _choices(fields: Fields, given: Mapping[str, Any]) -> None:
    """Do what ms-swift does to its arguments after parsing them."""
    for name in ("recompute_granularity", "moe_router_dtype"):
        if fields.get(name) == "none":
            fields.drop(name)
    fields.set("attention_backend", re.sub(r"_\d$", "", str(fields.get("attention_backend"))))
    if "muon" in str(fields.get("optimizer")):
        fields.set("use_distributed_optimizer", False)
    if fields.get("moe_enable_deepep") and "moe_token_dispatcher_type" not in given:
        fields.set("moe_token_dispatcher_type", "flex")
    if fields.get("optimizer_cpu_offload") and not fields.get("use_precision_aware_optimizer"):
        fields.leave_unread("optimizer_cpu_offload")  # only ms-swift 3 refuses this


def _add_shape(fields: Fields, shape: Shape) -> dict[str, str]:
    """Add the fields that tell which others are in use. Return the shape's own, by their names."""
    flags = {word for words in shape.words.values() for word in words} & {*flags_of_any_release()}
    names = {field_of(text_of(flag)) for flag in flags}
    for name in [name for name in names if isinstance(fields.peek(name), bool)]:
        fields.leave_unread(name)  # a later flag cannot undo a switch of the shape
    names -= fields.entries.keys()
    model = shape.preset.model
    of_model = {
        "num_moe_experts": model.experts,
        "moe_shared_expert_intermediate_size": model.shared_expert_ffn,
        "multi_latent_attention": bool(model.latent_attention),
        "max_position_embeddings": model.max_positions,
        "tokenizer_type": "NullTokenizer",
        "unpadded_vocab_size": model.vocab,
    }
    for name, value in of_model.items():
        if value and name not in fields.entries:
            fields.set(name, value, name)
    if model.experts and model.ffn_bias and "bias_dropout_fusion" not in fields.entries:
        fields.set("bias_dropout_fusion", False)  # ms-swift turns it off for such models
    return {name: name for name in names}


def read_swift_command(
    launched: Launched,
    folder: Path,
    variables: Mapping[str, str],
    release: str | None,
    chosen: Preset | None,
) -> Form:
    """Translate a script's `megatron` command. `chosen` is the model that model= names."""
    command, *words = launched.words or ("",)
    if command not in ("sft", "pt"):
        raise Unmodelled.of({"reinforcement learning": f"megatron {text_of(command)}"})
    given, fields = _given(words), Fields()
    is_of_release_3 = bool(given.keys() & _OF_RELEASE_3)
    fields.add("--", {**_DEFAULTS, "cross_entropy_loss_fusion": not is_of_release_3, **given})
    if not fields.take("language_model_only"):
        refuse_multimodal(_source(given), folder)
    _refuse_other_jobs(fields)
    shape = shape_of(_source(given), folder, chosen)
    fields.drop(*_MODEL_KEYS, *[x for x in fields.entries if _WITHOUT_EFFECT.fullmatch(x)])
    if "rope_scaling" in fields.entries:  # a Hugging Face setting, unlike Megatron's of that name
        fields.leave_unread("rope_scaling")
    _add_extra_kwargs(fields)
    _by_field(fields)
    _precision(fields)
    _choices(fields, given)
    keys = _add_shape(fields, shape)
    if is_of_release_3:
        has_tp = fields.count("tensor_model_parallel_size") > 1
        if has_tp and shape.preset.model.experts and "expert_tensor_parallel_size" not in given:
            fields.unread.append("--expert_tensor_parallel_size")  # before 3.9 it followed tp
        keys[VPP] = "--num_virtual_stages_per_pipeline_rank"
    nodes, gpus_per_node = _size(launched, variables)
    form = Form(
        FRAMEWORK,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        env=launched.env,
        notes=(*launched.notes, *shape.notes),
        length_limit=_length(fields),
        # The buffers of tp overlap have a fixed size, and ms-swift's batches do not.
        lacking_axes=("ep_overlap", "cuda_graphs", "activation_offload", "tp_overlap"),
    )
    spelling = Spelling("ms-swift", _key_of, is_yaml=False, keys=keys)
    return translated(fields, spelling, form, release, shape.words)
