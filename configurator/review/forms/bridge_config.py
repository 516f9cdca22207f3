"""The run_config.yaml that Megatron-Bridge saves. Its `_target_`s are only ever read as text."""

import re
from collections.abc import Mapping
from typing import Any

from configurator.errors import InputError, shown
from configurator.megatron.settings import SETTINGS
from configurator.review.flags import Unmodelled
from configurator.review.forms.form import FRAMEWORK, Fields, Form, section
from configurator.review.forms.spelling import Spelling
from configurator.review.forms.translation import CORE_NAMES, translated

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "uint8": "fp8"}
_ACTIVATIONS = {"squared_relu": "relu2", "fast_gelu": "gelu", "openai_gelu": "gelu"}
# By the class of the model, of its data or of the whole config.
_OTHER_JOBS = {
    "a vision or audio model": r"VL|Vision|Omni|Llava|LLaVA|Audio|ASR|MIMO|\dV[A-Z]|diffusion|_vl",
    "an encoder in Megatron-Bridge": r"T5|Bert",
    "distillation": r"Distill",
}
_OTHER_SECTIONS = {"peft": "LoRA and other adapters", "dpo": "preference optimisation"}
# The specs that build Megatron's usual layers.
_USUAL_SPECS = re.compile(
    r"(default|transformer_engine)_(layer|mamba_stack|hybrid_stack)_spec|get_gpt_decoder_block_spec"
    r"|get_default_(mamba|hybrid)_stack_spec|(mamba|hybrid)_stack_spec|None"
    r"|get_transformer_block_with_experimental_attention_variant_spec"
)
_OF_GEMMA = ("interleaved_attn_pattern", "query_pre_attn_scalar")
_SPEC_FIELDS = ("transformer_layer_spec", "mamba_stack_spec", "hybrid_stack_spec")
_OF_A_PROVIDER = re.compile(
    r"hf_model_.*|generation_config|mtp_enabled|mamba_chunk_size|builder|extra_checkpoint_metadata"
    r"|(low|high)_freq_factor|old_context_len|user_comm_overlap_cfg"
)
# The keys that are read of the sections beside model, optimizer and ddp.
_RUN_KEYS = {
    "train": (
        *("micro_batch_size", "global_batch_size", "rampup_batch_size", "step_batch_size_schedule"),
        *("decrease_batch_size_if_needed", "train_iters", "train_samples", "skip_train"),
        *("freeze_all_layers", "empty_unused_memory_level"),
    ),
    "validation": ("skip_train",),
    "scheduler": ("lr_decay_style",),
    "dist": ("use_torch_fsdp2", "use_tp_pp_dp_mapping"),
    "rng": ("seed", "te_rng_tracker"),
    "tokenizer": ("tokenizer_model",),
}
# What the dataclasses have where Megatron-LM's parser has something else.
_DEFAULTS = {
    "grad_reduce_in_fp32": False,
    "apply_rope_fusion": False,
    "moe_grouped_gemm": False,
    "moe_token_dispatcher_type": "allgather",
    "data_parallel_sharding_strategy": "no_shard",
}
_PRESETS = {
    "bf16_mixed": {"bf16": True, "fp16": False, "grad_reduce_in_fp32": True},
    "fp16_mixed": {"bf16": False, "fp16": True, "grad_reduce_in_fp32": True},
}


def _plain(value: Any) -> Any:
    """Return an enum's member, a dtype or a function by its name."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if not (isinstance(value, dict) and {"_call_", "_partial_"} & value.keys()):
        return value
    module, _, name = str(value.get("_target_")).rpartition(".")
    if name == "AttnBackend" and "_name_" not in value:  # older releases have only its number
        numbers = {"[1]": "flash", "[2]": "fused", "[3]": "unfused", "[4]": "local", "[5]": "auto"}
        return numbers.get(str(value.get("_args_")), value)
    if value.get("_call_") and "_name_" not in value:
        return value
    return value.get("_name_") or (_DTYPES.get(name, name) if module == "torch" else name)


def _section(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: _plain(value) for key, value in section(document, name).items()}


def _refuse_other_jobs(document: Mapping[str, Any], model: Mapping[str, Any]) -> None:
    found = {what: name for name, what in _OTHER_SECTIONS.items() if document.get(name)}
    for values in (document, model, section(document, "dataset")):
        target = str(values.get("_target_"))
        name = target.rpartition(".")[2]
        found |= {what: name for what, pattern in _OTHER_JOBS.items() if re.search(pattern, target)}
    towers = (x for x in model if re.match(r"(vision|audio)_(\w+_)?config", x) and model[x])
    if tower := next(towers, None):
        found.setdefault("a vision or audio model", f"model.{tower}")
    if found:
        raise Unmodelled.of(found)
    if own := next((x for x in _OF_GEMMA if x in model), None):
        raise InputError(
            f"has the layers of Gemma 2 or 3 (model.{own}), which are not read from this file. "
            "To plan such a job: configure model=CONFIG.json engine=bridge"
        )


def _precision(document: Mapping[str, Any], fields: Fields) -> None:
    """Lay `mixed_precision` over the other sections, as Bridge does."""
    preset = document.get("mixed_precision")
    if isinstance(preset, str):
        if (values := _PRESETS.get(preset.replace("-", "_"))) is None:
            raise InputError(
                f"mixed_precision: {shown(preset)} is only a name. Give the run_config.yaml of a "
                "checkpoint, which has its values."
            )
        for name, value in values.items():
            fields.set(name, value, f"mixed_precision.{name}")
    elif preset:
        values = _section(document, "mixed_precision")
        fields.drop(*(name for name, value in values.items() if value is None))
        fields.add("mixed_precision.", values)
        fields.drop("fp32")
    half = "bf16" if fields.get("bf16") else "fp16" if fields.get("fp16") else "fp32"
    if isinstance(preset, str) or fields.get("params_dtype", half) == half:
        fields.drop("params_dtype")


def _model(fields: Fields) -> None:
    fields.drop(*[name for name in fields.entries if _OF_A_PROVIDER.fullmatch(name)])
    for name in _SPEC_FIELDS:
        if fields.get(name) == "local_layer_spec":
            fields.set("transformer_impl", "local", fields.key(name))
        elif not _USUAL_SPECS.fullmatch(str(fields.get(name))):
            fields.leave_unread(name)
    fields.drop(*_SPEC_FIELDS)
    if "scale_factor" in fields.entries:  # of Llama 3.1's own provider, in earlier releases
        fields.rename({"scale_factor": "rope_scaling_factor"})
        fields.set("rope_scaling", True)
    if isinstance(name := fields.get("activation_func"), str):
        fields.set("activation_func", _ACTIVATIONS.get(name, name))
    if "vocab_size" in fields.entries:
        fields.set("tokenizer_type", "NullTokenizer")
        fields.drop("tokenizer_model")
        fields.set("unpadded_vocab_size", fields.count("vocab_size"), fields.key("vocab_size"))
    if fields.take("should_pad_vocab"):
        fields.drop("vocab_size")
    if fields.get("recompute_granularity") == "selective":  # only Megatron-LM refuses a method
        fields.drop("recompute_method")
    if fields.get("cuda_graph_modules") is not None:
        fields.drop("cuda_graph_scope")


def _key_of(name: str) -> str:
    sections = SETTINGS[name].sections.split() if name in SETTINGS else ()
    own = next((x for x in sections if x in ("optimizer", "ddp", "train", "checkpoint")), "model")
    own = "model" if "transformer" in sections else own
    return f"{own}.{next((old for old, new in CORE_NAMES.items() if new == name), name)}"


def read_bridge_config(document: Mapping[str, Any], release: str | None) -> Form:
    model, data = _section(document, "model"), _section(document, "dataset")
    _refuse_other_jobs(document, model)
    if not model or "_target_" not in {*document, *model}:
        raise InputError(
            "has only some of a Megatron-Bridge job's settings. Give the run_config.yaml of a "
            "checkpoint, or the file that logger.save_config_filepath writes."
        )
    fields = Fields()
    for name, value in _DEFAULTS.items():
        fields.set(name, value, _key_of(name))
    for name in ("optimizer", "ddp"):
        fields.add(f"{name}.", _section(document, name))
    for name in ("use_distributed_optimizer", "overlap_param_gather"):  # on if either has it
        if _section(document, "optimizer").get(name) is True:
            fields.set(name, True)
    for name, keys in _RUN_KEYS.items():
        fields.add(f"{name}.", _section(document, name), keys)
    fields.add("model.transformer.", _section(model, "transformer"))  # of a GPTModelConfig
    fields.add("model.", {name: x for name, x in model.items() if name != "transformer"})
    # The data's length is what is trained on. In earlier releases the model's may be longer.
    fields.add("dataset.", data, ["seq_length", "sequence_length"])
    fields.rename({"sequence_length": "seq_length"})
    fields.add("comm_overlap.", _section(document, "comm_overlap"))
    _precision(document, fields)
    _model(fields)
    if fields.take("use_custom_fsdp") or section(document, "dist").get("use_megatron_fsdp"):
        fields.set("use_megatron_fsdp", True)
    if data.get("skip_getting_attention_mask_from_dataset") is False:
        fields.set("create_attention_mask", True, "dataset.create_attention_mask")
    gpus = fields.count("data_parallel_size")
    for axis in ("tensor_model", "pipeline_model", "context"):
        gpus *= fields.count(f"{axis}_parallel_size", 1)
    fields.drop("data_parallel_size")
    # Pretraining cuts a stream of tokens. Fine-tuning takes samples as they are, unless packed.
    is_cut = re.search(r"GPTDatasetConfig|FIM|^None$", str(data.get("_target_")))
    is_packed = any(data[name] for name in data if re.fullmatch(r"\w*pack\w*_specs", name))
    form = Form(
        FRAMEWORK,
        gpus=gpus or None,
        env={name: str(value) for name, value in section(document, "env_vars").items()},
        length_limit="" if is_cut or is_packed else fields.key("seq_length"),
        has_started="_target_" in model and bool(section(document, "train")),
    )
    return translated(fields, Spelling("Megatron-Bridge", _key_of), form, release)
