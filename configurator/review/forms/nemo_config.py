"""The YAML of NeMo 1 and its launcher, for GPT-style models.

NeMo hands each key of `model:` that TransformerConfig also has to megatron-core as it is. The other
keys, and the defaults, follow megatron_base_model.py and megatron_gpt_model.py of NeMo 2.4.
"""

import re
from collections.abc import Mapping
from typing import Any

from configurator.errors import InputError, shown
from configurator.review.flags import Unmodelled
from configurator.review.forms.form import FRAMEWORK, Fields, Form, resolved, section, whole
from configurator.review.forms.interpolation import Interpolation
from configurator.review.forms.spelling import Spelling
from configurator.review.forms.translation import CORE_NAMES, LAYOUT, translated
from configurator.shell.launch_line import Unresolved

STAGE = "training"  # the launcher's composed config has the job under this key
_NAMES = {
    "encoder_seq_length": "seq_length",
    "bias": "add_bias_linear",
    "qkv_bias": "add_qkv_bias",
    "rotary_percentage": "rotary_percent",
    "override_vocab_size": "vocab_size",
    "scale_positional_embedding": "rope_scaling",
    "scale_factor": "rope_scaling_factor",
    "bias_dropout_add_fusion": "bias_dropout_fusion",
    "activations_checkpoint_granularity": "recompute_granularity",
    "activations_checkpoint_method": "recompute_method",
    "activations_checkpoint_num_layers": "recompute_num_layers",
    "ub_tp_comm_overlap": "tp_comm_overlap",
    "fp8_params": "fp8_param_gather",
}
_OPTIMIZER_NAMES = {
    "overlap_grad_sync": "overlap_grad_reduce",
    "overlap_param_sync": "overlap_param_gather",
    **{x: x for x in ("lr", "weight_decay", "overlap_param_gather_with_optimizer_step")},
    "num_distributed_optimizer_instances": "num_distributed_optimizer_instances",
}
_DEFAULTS = {
    "apply_rope_fusion": False,
    "moe_grouped_gemm": False,
    "moe_token_dispatcher_type": "allgather",
}
# Keys on data, checkpoints, logs and the network, and those that megatron-core's layers ignore.
_WITHOUT_EFFECT = re.compile(
    r"dist_ckpt_.*|(restore|resume)_from_.*|native_amp_.*|grad_(allreduce|div_ar)_.*|nsys_profile"
    r"|(pre|post)_process|onnx_safe|apex_.*|gradient_as_bucket_view|sync_batch_comm|gc_.*|sharp"
    r"|use_scaled_init_method|do_layer_norm_weight_decay|normalize_attention_scores|reduce_amax"
    r"|get_attention_mask_from_fusion|nccl_communicator_config_path|validation_.*|.*megatron_timer.*"
    r"|ub_tp_comm_.*_.*|fsdp_.*|reset_lr.*|openai_gelu|precision|target|nemo_version|memory_profile"
    r"|(low|high)_freq_factor|old_context_len|apply_query_key_layer_scaling|answer_only_loss"
    r"|save_nemo_on_.*|(train|valid|test)_ds|data|optim|tokenizer|fp8_(e4m3|hybrid)|vocab_size"
)
_OPTIMIZER_WITHOUT_EFFECT = re.compile(
    r"name|sched|betas|eps|.*bucket.*|contiguous_.*|lock_timeout|nccl_ub|grad_sync_dtype"
    r"|average_in_collective|align_param_gather|check_for_nan_in_grad|capturable"
)
_USUAL = {"transformer_block_type": "pre_ln", "attention_type": "multihead"}
_USUAL_SPECS = (None, "", "te_gpt", "megatron_gpt_full_te_layer_autocast", "decoder_block_gpt")
# By the keys of `model:` or `trainer:` that only such jobs have.
_OTHER_JOBS = {
    "a vision model": r"mm_cfg|vision.*|img_[hw]|unet.*|first_stage_config|nerf",
    "an encoder in NeMo": r"bert_.*|encoder|decoder",
    "retrieval (Retro)": r"retro.*|chunk_size",
    "a hybrid in NeMo": r"hybrid_override_pattern|hyena",
    "reinforcement learning": r"ppo|dpo|rm|kto|spin|rs|reinforce|grpo",
    "speech": r"preprocessor|sample_rate|perception",
}
_ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu", "squared-relu": "relu2"}
_NORMS = {"layernorm": "LayerNorm", "layernorm1p": "LayerNorm", "rmsnorm": "RMSNorm"}
_SHARDED_OPTIMIZERS = ("mcore_distributed_optim", "distributed_fused_adam")


def _refuse_other_jobs(job: Mapping[str, Any]) -> None:
    model = section(job, "model")
    found = {
        what: f"{name}.{key}"
        for name in ("trainer", "model")
        for key, value in section(job, name).items()
        for what, pattern in _OTHER_JOBS.items()
        if value is not None and re.fullmatch(pattern, key)
    }
    if section(model, "peft").get("peft_scheme") not in (None, "none"):
        found["LoRA and other adapters"] = "model.peft"
    if "inference" in job:
        found["inference"] = "inference"
    if found:
        raise Unmodelled.of(dict([next(iter(found.items()))]))
    if model.get("restore_from_path") or "train_ds" in section(model, "data"):
        raise InputError(
            "fine-tunes a .nemo file, whose shape and settings are not in this one. To plan it: "
            "configure model=... mode=finetune"
        )
    defaults = job.get("defaults")
    others = (
        [x for x in defaults if "tp_overlap" not in str(x)] if isinstance(defaults, list) else []
    )
    if others := [x for x in others if x != "_self_"]:
        raise InputError(
            f"takes settings from {shown(others[0])} in its defaults. Give the composed config, "
            "which the launcher writes beside its results as NAME_hydra.yaml."
        )


def _word(fields: Fields, name: str, default: str, choices: Mapping[str, Any]) -> str:
    key, word = fields.key(name), str(fields.take(name, default)).lower()
    if word not in choices:
        raise Unmodelled.of({f"the choice {shown(word)}": key})
    return word


def _layers(fields: Fields) -> None:
    key, name = (
        fields.key("activation"),
        str(fields.take("activation", "gelu")).removeprefix("fast-"),
    )
    fields.set("activation_func", _ACTIVATIONS.get(name, name), key)
    fields.set("gated_linear_unit", name.endswith("glu"), key)
    key, norm = fields.key("normalization"), _word(fields, "normalization", "layernorm", _NORMS)
    fields.set("normalization", _NORMS[norm], key)
    if norm == "layernorm1p":
        fields.set("layernorm_zero_centered_gamma", True)
    fields.drop(*(name for name, usual in _USUAL.items() if fields.get(name) == usual))
    if fields.get("name") in _USUAL_SPECS:
        has_spec = bool(fields.take("name"))
    else:
        has_spec = True
        fields.unread.append(f"{fields.key('name')}={shown(fields.take('name'))}")
    has_engine = fields.take("transformer_engine") or has_spec
    has_flash = fields.take("use_flash_attention")
    if not fields.take("mcore_gpt"):
        fields.unread.append("model.mcore_gpt=false")  # NeMo's own layers
        has_engine = has_engine or has_flash
    elif not has_engine:  # earlier releases of NeMo use it all the same
        fields.unread.append("model.transformer_engine=false")
        has_engine = True
    fields.set("transformer_impl", "transformer_engine" if has_engine else "local")


def _recomputation(fields: Fields) -> None:
    granularity, method = fields.get("recompute_granularity"), fields.get("recompute_method")
    if granularity == "full" and method == "block" and fields.get("recompute_num_layers") == 0:
        fields.drop("recompute_granularity")
    if granularity == "selective":
        fields.drop("recompute_method", "recompute_num_layers")
    if not granularity:  # then these choose among nothing
        fields.drop("activations_checkpoint_layers_per_pipeline")
        fields.drop("num_micro_batches_with_partial_activation_checkpoints")


def _precision(fields: Fields, trainer: Mapping[str, Any], model: Mapping[str, Any]) -> None:
    precision = str(resolved("trainer.precision", trainer.get("precision", 32)))
    bits = precision.removesuffix("-mixed").removesuffix("-true")
    if bits not in ("bf16", "16", "32"):
        raise Unmodelled.of({f"the precision {shown(precision)}": "trainer.precision"})
    fields.set("bf16", bits == "bf16", "trainer.precision")
    fields.set("fp16", bits == "16", "trainer.precision")
    if not fields.take("megatron_amp_O2") and bits != "32":
        fields.unread.append("model.megatron_amp_O2=false")  # fp32 weights under autocast
    if fields.take("fp8"):
        formats = [x for x in ("e4m3", "hybrid") if resolved(x, model.get(f"fp8_{x}"))]
        if not formats:
            raise InputError("model.fp8 needs model.fp8_e4m3 or model.fp8_hybrid.")
        fields.set("fp8", formats[0], "model.fp8")


def _optimizer(fields: Fields, optim: Mapping[str, Any]) -> None:
    name = resolved("model.optim.name", optim.get("name", "fused_adam"))
    fields.set("use_distributed_optimizer", name in _SHARDED_OPTIMIZERS)
    if name not in (*_SHARDED_OPTIMIZERS, "fused_adam", "adam", "adamw"):
        fields.unread.append(f"model.optim.name={shown(name)}")
    elif name == "distributed_fused_adam":
        fields.notes.append("Apex's distributed Adam is read as Megatron's distributed optimizer.")
        fields.set("overlap_grad_reduce", True, "model.optim.overlap_grad_sync")
    gradients = resolved("model.optim.grad_sync_dtype", optim.get("grad_sync_dtype", "fp32"))
    is_halved = name in _SHARDED_OPTIMIZERS and "16" in str(gradients)
    fields.set("grad_reduce_in_fp32", not is_halved)
    for key, value in optim.items():
        if key in _OPTIMIZER_NAMES and value is not None:
            fields.set(_OPTIMIZER_NAMES[key], value, f"model.optim.{key}")
        elif value and not _OPTIMIZER_WITHOUT_EFFECT.fullmatch(key):
            fields.unread.append(f"model.optim.{key}")
    if isinstance(betas := optim.get("betas"), list):
        for number, beta in enumerate(betas[:2], 1):
            fields.set(f"adam_beta{number}", beta, "model.optim.betas")
    if fields.take("fsdp"):
        raise Unmodelled.of({"PyTorch's FSDP in NeMo": "model.fsdp"})


def _tokenizer(fields: Fields, tokenizer: Mapping[str, Any]) -> None:
    """Name the tokenizer, from which the vocabulary is guessed unless it is overridden."""
    if "vocab_size" in fields.entries:
        fields.set("tokenizer_type", "NullTokenizer")
        fields.set("unpadded_vocab_size", fields.count("vocab_size"), fields.key("vocab_size"))
        return
    key = "model" if tokenizer.get("library") in ("sentencepiece", "tiktoken") else "type"
    name = tokenizer.get(key) or "tokenizer" if tokenizer else "GPT2BPETokenizer"
    fields.set("tokenizer_model", name, f"model.tokenizer.{key}")


def _count(trainer: Mapping[str, Any], name: str) -> int | Unresolved | None:
    """Return the number of nodes or devices. Lightning also takes a list of devices, or all."""
    value = trainer.get(name)
    if name == "num_nodes" and value is None:  # such files get it from their launcher
        return Unresolved("trainer.num_nodes", ())
    if isinstance(value, Unresolved):
        return value
    if isinstance(value, list):
        return len(value) or None
    return None if value in (None, -1, "auto") else whole(f"trainer.{name}", value) or None


def _key_of(name: str) -> str | None:
    if name in (
        LAYOUT,
        "optimizer_cpu_offload",
        "use_precision_aware_optimizer",
        "use_megatron_fsdp",
    ):
        return None
    for prefix, names in (("model.optim.", _OPTIMIZER_NAMES), ("model.", _NAMES | CORE_NAMES)):
        if own := next((old for old, new in names.items() if new == name), None):
            return prefix + own
    return f"model.{name}"


_SPELLING = Spelling(
    "NeMo 1",
    _key_of,
    phrases={
        flag: (f"{key}: {with_flag}", f"{key}: {without}")
        for flag, key, with_flag, without in (
            (
                "--use-distributed-optimizer",
                "model.optim.name",
                _SHARDED_OPTIMIZERS[0],
                "fused_adam",
            ),
            ("--grad-reduce-in-bf16", "model.optim.grad_sync_dtype", "bf16", "fp32"),
            ("--transformer-impl", "model.transformer_engine", "true", "true"),
        )
    },
)


def read_nemo_config(
    document: Mapping[str, Any], given: Mapping[str, str], release: str | None
) -> Form:
    place = () if "trainer" in document else (STAGE,)
    job = section(document, STAGE) if place else dict(document)
    interpolation = Interpolation(document, given)
    for name in ("trainer", "model"):
        job[name] = interpolation.resolved(job.get(name), (*place, name))
    _refuse_other_jobs(job)
    trainer, model, fields = section(job, "trainer"), section(job, "model"), Fields()
    for name, value in _DEFAULTS.items():
        fields.set(name, value, f"model.{name}")
    fields.add("model.", {k: x for k, x in model.items() if not _WITHOUT_EFFECT.fullmatch(k)})
    custom = "mcore_customization_config"
    fields.drop(custom)
    fields.add(f"model.{custom}.", section(model, custom))
    fields.rename(_NAMES)
    fields.add("model.data.", section(model, "data"), ["seq_length"])  # what is trained on
    if model.get("get_attention_mask_from_fusion") is False:
        fields.set("create_attention_mask", True, "model.get_attention_mask_from_fusion")
    _layers(fields)
    _recomputation(fields)
    _precision(fields, trainer, model)
    _optimizer(fields, section(model, "optim"))
    _tokenizer(fields, section(model, "tokenizer"))
    if not (fields.get("sequence_parallel") and fields.count("tensor_model_parallel_size") > 1):
        fields.drop("tp_comm_overlap")  # NeMo turns it off
    if isinstance(steps := trainer.get("max_steps"), int) and steps > 0:
        fields.set("train_iters", steps, "trainer.max_steps")
    if trainer.get("accumulate_grad_batches", 1) != 1:
        fields.unread.append("trainer.accumulate_grad_batches")
    form = Form(
        FRAMEWORK,
        nodes=_count(trainer, "num_nodes"),
        gpus_per_node=_count(trainer, "devices"),
        lacking_axes=("ep_overlap", "cuda_graphs", "activation_offload", "offload"),
    )
    return translated(fields, _SPELLING, form, release)
