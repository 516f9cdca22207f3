"""megatron-core's settings as Megatron-LM's flags, for frameworks that fill in its config classes.

Most fields have a flag of their own name. What only Megatron-LM's parser and entry script ask for
is supplied here, so that their rules do not fail a job that never meets them.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from configurator.engines.environment import CONNECTIONS
from configurator.errors import InputError, listed, shown
from configurator.megatron import pairs
from configurator.megatron.architecture_settings import HYBRID_PATTERN_SINCE
from configurator.megatron.known_flags import Known, flags_of_any_release, known_flags
from configurator.megatron.releases import at_least, hybrid_spec, series
from configurator.megatron.settings import SETTINGS
from configurator.recipes.schema import MEGATRON_RELEASES
from configurator.review.flags import Unmodelled, how_to_give
from configurator.review.forms.form import Entry, Fields, Form, whole
from configurator.review.forms.spelling import Spelling, field_of, turns_on
from configurator.review.imported import unknown_values
from configurator.review.layer_lists import LIST_FLAGS
from configurator.review.script_release import release_of_settings
from configurator.shell.launch_line import Unresolved, Word, text_of

VPP, LAYOUT = "virtual_pipeline_model_parallel_size", "pipeline_model_parallel_layout"
# megatron-core's names for what Megatron-LM's parser names otherwise.
CORE_NAMES = {
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "use_te_rng_tracker": "te_rng_tracker",
}
# The fields that do nothing unless one of the fields on the right is set.
_DEPENDS_ON = {
    r"moe_|expert_tensor|expert_gtp": ("num_moe_experts",),
    r"moe_router_aux_loss_fusion": ("moe_router_fusion",),
    r"moe_shared_expert_(?!inter)": ("moe_shared_expert_intermediate_size",),
    r"moe_(pad_expert_input|token_drop_policy)": ("moe_expert_capacity_factor",),
    r"fp8_|reuse_grad_buf|keep_fp8|tp_only_amax": ("fp8",),
    r"fp4_": ("fp4",),
    r"first_last_layers|moe_router_padding": ("fp8", "fp4"),
    r"num_layers_at_": ("first_last_layers_bf16",),
    r"mtp_(?!num_layers)|keep_mtp": ("mtp_num_layers",),
    r"linear_|gdn_|dsa_|csa_": ("experimental_attention_variant",),
    r"mamba_|use_mamba|hybrid_(attention|mlp)": ("hybrid_layer_pattern", "is_hybrid_model"),
    r"mhc_": ("enable_mhc_connections",),
    r"mup_": ("use_mup",),
    r"qk_clip_": ("qk_clip",),
    r"(q|kv)_lora|qk_(head|pos)|v_head|rope_type|rotary_scaling|mscale|original_max|beta_": (
        "multi_latent_attention",
    ),
    r"rope_scaling_": ("rope_scaling",),
    r"tp_comm_(?!overlap$)": ("tp_comm_overlap",),
    r"cpu_offloading_": ("cpu_offloading",),
    r"offload_modules|min_offloaded": ("fine_grained_activation_offloading",),
    r"optimizer_offload|overlap_cpu_opt|pin_cpu|use_torch_optimizer": ("optimizer_cpu_offload",),
    r"(megatron_)?fsdp_|.*sharding_strategy|preserve_fp32": ("use_megatron_fsdp",),
    r"cuda_graph_(?!impl)": ("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph"),
    r"cross_entropy_fusion_impl": ("cross_entropy_loss_fusion",),
    r"wgrad_deferral": ("defer_embedding_wgrad_compute",),
    r"recompute_(method|num_layers|modules)": ("recompute_granularity",),
    r"window_attn": ("window_size",),
    r"(initial_|min_)?loss_scale|hysteresis|fp16_": ("fp16",),
    r"overlap_param_gather$": ("use_distributed_optimizer", "use_megatron_fsdp"),
    r"overlap_param_gather": ("overlap_grad_reduce",),
    r"microbatch_group|overlap_p2p_comm_": (VPP, LAYOUT),
}
# Fields that follow from others, or that bear on neither the model nor its cost.
_WITHOUT_EFFECT = re.compile(
    r"_.*|(?!use_).*_func|.*init_method|(pipeline|autocast)_dtype|timers|config_logger_dir|barrier_with.*"
    r"|inference_.*|.*_num_sms.*|batch_p2p_.*|overlap_p2p_comm|align_param_gather|log_.*"
    r"|deallocate_pipeline_outputs|persist_layer_norm|perform_initialization|use_cpu_init.*"
    r"|async_tensor_model_parallel_allreduce|tp_comm_(overlap_cfg|bootstrap_backend)|check_for_.*"
    r"|cuda_graph_(use_single_mempool|warmup_steps)|moe_per_layer_logging|average_in_collective"
    r"|bucket_size|gradient_reduce_div_fusion|(soap|adaptive_muon|lion|sgd|gdp)_.*|is_hybrid_model"
    r"|variable_seq_lengths|tp_only_amax_red|fp8_interval|.*dist_checkpoint|test_mode"
    r"|overlap_param_gather_with_optimizer_step|store_param_remainders|.*_use_decoupled_grad"
)
# Fields that change what is learned but not the cost, and have no flag. Their usual values.
_ONLY_LEARNED: dict[str, float | None] = {"softmax_scale": None, "beta_fast": 32, "beta_slow": 1}
_ONLY_LEARNED |= {"decoupled_weight_decay": True, "grad_norm_skip_threshold": float("inf")}
# The fields without a flag that are usually not null, false or zero.
_USUAL = {
    **dict.fromkeys(("parallel_output", "scatter_embedding_sequence_parallel"), True),
    **dict.fromkeys(("cpu_offloading_activations", "mla_proj_use_quantization"), True),
    **dict.fromkeys(("fsdp_all_gather_in_start_param_sync", "preserve_fp32_weights"), True),
    **dict.fromkeys(("gtp_weight_remat_size", "expert_gtp_weight_remat_size"), 1),
}
# What Megatron-LM's entry script needs, or does unasked, and other frameworks do not.
_OF_THE_ENTRY_SCRIPT = {
    "mock_data": True,
    "create_attention_mask": False,
    "eval_interval": 1000,
    "tokenizer_type": "HuggingFaceTokenizer",
    "tokenizer_model": "tokenizer",
}
_LETTERS_OF_LAYERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}


@functools.cache
def _flags_by_field(release: str | None) -> dict[str, list[Known]]:
    """Return a release's flags, or those of any, by the field that they set."""
    table = known_flags(release) if release else flags_of_any_release()
    found: dict[str, list[Known]] = {}
    for known in dict.fromkeys(table.values()):
        names = {field_of(known.flag), known.dest.removesuffix("_deprecated")}
        for name in names - {"vocab_size"} if known.flag == "--vocab-size" else names:
            found.setdefault(name, []).append(known)
    for setting in SETTINGS.values():  # YaRN and latent attention share some flags
        if setting.flag in table:
            found.setdefault(setting.field, [table[setting.flag]])
    return found


def _is_off(value: Any) -> bool:
    return not value or value == "none"


def _drop_unused(fields: Fields) -> None:
    for pattern, switches in _DEPENDS_ON.items():
        if all(_is_off(fields.peek(name)) for name in switches):
            fields.drop(*[name for name in fields.entries if re.match(pattern, name)])
    unused = {
        "muon_.*|.*layer_wise.*": "muon" not in str(fields.peek("optimizer")),
        "apply_rope_fusion": fields.peek("position_embedding_type")
        in (None, "learned_absolute", "none")
        and not fields.peek("multi_latent_attention"),
        "embedding_init_method_std": fields.peek("embedding_init_method_std")
        == fields.peek("init_method_std"),
        "yarn_.*": fields.peek("position_embedding_type") != "yarn",
        "moe_flex.*|moe_hybridep.*": fields.peek("moe_token_dispatcher_type") != "flex",
        "recompute_modules": fields.peek("recompute_granularity") == "full",
        "cp_comm_type": fields.peek("context_parallel_size") in (None, 1),
        "microbatch_group.*": fields.peek("microbatch_group_size_per_vp_stage")
        == fields.peek("pipeline_model_parallel_size"),
        VPP: fields.peek(VPP) == 1 or fields.peek(LAYOUT),
        "masked_softmax_fusion": fields.peek("transformer_impl") != "local",
    }
    pattern = "|".join([_WITHOUT_EFFECT.pattern, *(x for x in unused if unused[x])])
    fields.drop(*[name for name in fields.entries if re.fullmatch(pattern, name)])


def _activation(fields: Fields) -> dict[str, Any]:
    """Take the activation's fields, and return its flags."""
    key, name = fields.key("activation_func"), fields.take("activation_func", "gelu")
    config = {
        "gated_linear_unit": fields.take("gated_linear_unit", False),
        "bias_activation_fusion": fields.take("bias_activation_fusion", True),
        "add_bias_linear": fields.get("add_bias_linear", True),
    }
    with_flag = ("silu", "quick_gelu") if config["gated_linear_unit"] else ("gelu", "relu2")
    if name not in with_flag:
        nearest = "gated quick GELU" if config["gated_linear_unit"] else "GELU"
        fields.notes.append(f"{key} has no flag in Megatron-LM, and is read as {nearest}.")
    return dict(pairs.activation_flags(name, config, ""))


def _layout_text(key: str, stages: Any) -> str:
    try:
        return "|".join("".join(_LETTERS_OF_LAYERS[x] for x in stage) for stage in stages)
    except (KeyError, TypeError):
        raise InputError(f"{key} must be a string such as Et*4|t*4L, or lists of layers.") from None


def _derive(fields: Fields) -> None:
    """Set the arguments of Megatron-LM that say what several fields say, or say it otherwise."""
    groups, heads = fields.peek("num_query_groups"), fields.peek("num_attention_heads")
    if groups is None or groups == heads or fields.get("multi_latent_attention"):
        fields.drop("num_query_groups")
    else:
        fields.set("group_query_attention", True)
    if "seq_length" in fields.entries:
        length = max(fields.count("seq_length"), fields.count("max_position_embeddings"))
        fields.set("max_position_embeddings", length)
    if not isinstance(stages := fields.get(LAYOUT, ""), str):
        fields.set(LAYOUT, _layout_text(fields.key(LAYOUT), stages))
    if isinstance(window := fields.get("window_size"), list):
        fields.set("window_size", ",".join(map(str, window)))
    elif isinstance(window, int):
        fields.leave_unread("window_size")  # a provider's own attention reads it
    if fields.get("use_megatron_fsdp"):
        fields.set("ckpt_format", "fsdp_dtensor")
    if fields.take("fp8_param") and not fields.get("fp8_param_gather"):
        fields.unread.append("fp8_param without fp8_param_gather")
    if not fields.get("bf16") and fields.take("grad_reduce_in_fp32") and fields.get("fp16"):
        fields.set("accumulate_allreduce_grads_in_fp32", True)
    for name, value in _OF_THE_ENTRY_SCRIPT.items():
        if fields.peek(name) is None:
            fields.set(name, value)
    if fields.get(of_experts := "expert_num_distributed_optimizer_instances") == 1:
        fields.drop(of_experts)
    fields.drop("cpu_offloading", "fp4_param")


def _words(known: Known, entry: Entry) -> tuple[Word, ...]:
    """Return a value as the words after its flag."""
    key, value = entry
    if isinstance(value, Unresolved):
        return (value,)
    if known.flag in LIST_FLAGS and isinstance(value, list):
        return (f"[{','.join(str(whole(key, int(x) if x in (0, 1) else x)) for x in value)}]",)
    items = value if isinstance(value, list) else [value]
    if len(items) > known.most_values or any(isinstance(x, dict | list | bool) for x in items):
        raise InputError(f"{key} takes one number or word, not {shown(value)}.")
    is_count = known.kind == "int" and not str(value).startswith("-")
    words = tuple(str(whole(key, x) if is_count else x) for x in items)
    for word in words:
        if word.startswith("--") or (known.kind and not _is_number(word)):
            raise InputError(f"{key} cannot be {shown(word)}.")
    return words


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text))


def _is_default(known: Known, words: tuple[Word, ...]) -> bool:
    text = " ".join(map(text_of, words))
    if _is_number(text) and _is_number(known.default):
        return float(text) == float(known.default)
    return text == known.default or (text == "0" and not known.default and known.kind == "int")


def _flag_of(name: str, entry: Entry, release: str) -> tuple[Word, ...] | None:
    """Return the words that set a field: none for a default, and None if the release cannot."""
    flags = _flags_by_field(release).get(name)
    if not flags:
        return None
    if valued := next((known for known in flags if known.takes != "0"), None):
        words = _words(valued, entry)
        return (valued.flag, *words) if words and not _is_default(valued, words) else ()
    if entry.value not in (True, False):
        raise InputError(f"{entry.key} must be true or false, not {shown(entry.value)}.")
    is_on = any(known.default == "True" or not turns_on(known.flag) for known in flags)
    if entry.value == is_on:
        return ()
    return next(((known.flag,) for known in flags if turns_on(known.flag) != is_on), None)


def _is_usual(name: str, entry: Entry) -> bool:
    """Return whether a field has the value that some release gives it unasked."""
    if name in _flags_by_field(None):
        return any(_flag_of(name, entry, release) == () for release in MEGATRON_RELEASES)
    return bool(entry.value == _USUAL[name]) if name in _USUAL else not entry.value


def _telling_words(fields: Fields) -> Iterator[Word]:
    """Yield the flags that a release needs to have: those of values that are nowhere a default."""
    for name, entry in fields.entries.items():
        if name in _flags_by_field(None) and not _is_usual(name, entry):
            spelled = (_flag_of(name, entry, release) for release in MEGATRON_RELEASES)
            yield from next(filter(None, spelled), ())


def _refuse_other_choices(fields: Fields) -> None:
    for name, (key, value) in fields.entries.items():
        rows = [x for r in MEGATRON_RELEASES for x in _flags_by_field(r).get(name, ())]
        choices = {choice for known in rows for choice in known.choices}
        if choices and isinstance(value, str) and value not in choices:
            raise Unmodelled.of({f"the choice {shown(value)}": key})


def _flag_words(fields: Fields, release: str) -> list[Word]:
    words: list[Word] = []
    for name, entry in list(fields.entries.items()):
        spelled = _flag_of(name, entry, release)
        if spelled is None and not _is_usual(name, entry):
            fields.leave_unread(name)
        words += spelled or ()
    return words


def _ask_for_unresolved(fields: Fields) -> None:
    """Ask at once for all that is unresolved. Only a tokenizer's name may stay so."""
    fields_and_words = (
        (name, key, word)
        for name, (key, value) in fields.entries.items()
        for word in (value if isinstance(value, list) else [value])
    )
    lines = [
        f"{key} {how_to_give(word)}"
        for name, key, word in fields_and_words
        if isinstance(word, Unresolved) and name != "tokenizer_model"
    ]
    if lines:
        raise unknown_values(lines)


def _connections(fields: Fields, env: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with the variable that only Megatron-LM's parser insists on."""
    others = {name: value for name, value in env.items() if name != CONNECTIONS}
    has_fsdp = fields.get("use_megatron_fsdp") or fields.get("use_torch_fsdp2")
    return others if has_fsdp else {**others, CONNECTIONS: "1"}


def translated(
    fields: Fields,
    spelling: Spelling,
    form: Form,
    release: str | None,
    shape: Mapping[str, tuple[Word, ...]] | None = None,
) -> Form:
    """Return `form` with the flags for `fields`, in the given release or in one that suits them.

    `shape` has the model's flags for each release, where `fields` do not describe it.
    """
    names = set(fields.entries)
    fields.rename(CORE_NAMES)
    keys = {name: entry.key for name, entry in fields.entries.items() if entry.key}
    switches = [] if shape else [flag for flag, is_on in _activation(fields).items() if is_on]
    is_hybrid = any(map(fields.peek, ("hybrid_layer_pattern", "hybrid_override_pattern")))
    if is_hybrid:
        fields.set("is_hybrid_model", True)
    _drop_unused(fields)
    _ask_for_unresolved(fields)
    learned = [fields.key(x) for x, usual in _ONLY_LEARNED.items() if fields.get(x, usual) != usual]
    fields.drop(*_ONLY_LEARNED)
    if not shape and "hidden_size" in fields.entries and not fields.get("ffn_hidden_size"):
        fields.set("ffn_hidden_size", 4 * fields.count("hidden_size"))  # also where it is gated
    _derive(fields)
    _refuse_other_choices(fields)
    notes = fields.notes
    if release is None:
        newest = shape[MEGATRON_RELEASES[-1]] if shape else ()
        release = release_of_settings(names, (*newest, *_telling_words(fields)))
        notes.append(f"It is judged by the rules of Megatron {series(release)}; megatron= sets it.")
    if learned:
        notes.append(f"These change what is learned, and a recipe lacks them: {listed(learned)}.")
    if is_hybrid:
        switches += ["--spec", *hybrid_spec(release)]
        if not at_least(release, HYBRID_PATTERN_SINCE):
            fields.rename({"hybrid_layer_pattern": "hybrid_override_pattern"})
    words = (*(shape[release] if shape else ()), *_flag_words(fields, release), *switches)
    return replace(
        form,
        words=words,
        env=_connections(fields, form.env),
        notes=(f"It is read as a job of {spelling.framework}.", *form.notes, *notes),
        unread=tuple(dict.fromkeys(fields.unread)),
        release=release,
        spelling=replace(spelling, keys={**keys, **spelling.keys}),
    )
