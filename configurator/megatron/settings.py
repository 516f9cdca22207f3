"""The table of Megatron's settings, and a recipe as their values.

Our trainer hands the values to megatron-core, `flags` spells them for Megatron-LM, Bridge's engine
prefixes their sections, and the script reader follows each recipe key backwards.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from configurator.layouts.software import overlaps_tp_of
from configurator.layouts.splits import is_even
from configurator.megatron import feature_settings as features
from configurator.megatron import layer_patterns, pairs, run_length
from configurator.megatron.architecture_settings import ARCHITECTURE, frequency_setting
from configurator.megatron.muon_settings import muon_config
from configurator.megatron.releases import at_least
from configurator.megatron.schedule_settings import BRANCH, GROWING_BATCH, RATE_SCHEDULE, RUN_LENGTH
from configurator.megatron.setting import TRANSFORMER, Config, FlagValues, Setting
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import Model, Recipe
from configurator.sizing.counts import padded

NORMALIZATIONS = {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}
_DTYPES = {"fp16": "float16", "fp32": "float32"}  # with any other precision, weights are bf16
_LM_ONLY = ""
_Codec = Callable[[Any, Config, str], FlagValues]


def _of_first_stack(name: str) -> _Codec:
    """Return the codec of a flag that an encoder-decoder spells for its encoder."""
    return lambda x, c, _: {f"--encoder-{name}" if c["decoder_num_layers"] else f"--{name}": x}


def _only_if(flag: str, is_needed: Callable[[Config], object]) -> _Codec:
    return lambda x, c, _: {flag: x if is_needed(c) else None}


def _grouped_gemm_flags(is_on: bool | None, _: Config, release: str) -> FlagValues:
    is_on_by_default = at_least(release, "0.21")
    return {
        "--moe-grouped-gemm": is_on,
        "--no-moe-grouped-gemm": is_on is False and is_on_by_default,
    }


def _has_rope(model: Model) -> bool:
    return model.position == "rope"


def _has_relative_positions(model: Model) -> bool:
    return model.position == "relative"


def _window(recipe: Recipe) -> int | None:
    return recipe.model.window_at(recipe.training.seq)


def _activation(recipe: Recipe) -> str:
    """Return the activation's name. The fused GELU is the tanh form, whichever is asked for."""
    name = recipe.model.activation
    return "gelu" if name == "gelu_tanh" and recipe.kernels.fused_activation else name


def _of_experts(field: str, source: Any, flag: str = "", **more: Any) -> Setting:
    return Setting(field, source, flag, applies=lambda m: m.experts, **more)


def _of_yarn(field: str, flag: str = "") -> Setting:
    return Setting(field, None, flag, sections="model", since=pairs.YARN_SINCE)


def _of_run(field: str, source: Any, sections: str, flag: str | None = "", **more: Any) -> Setting:
    return Setting(field, source, flag, sections=sections, is_costed=False, **more)


MODEL = (
    Setting("num_layers", lambda r: r.model.layers, codec=_of_first_stack("num-layers")),
    Setting("decoder_num_layers", lambda r: r.model.decoder_layers or None, sections=_LM_ONLY),
    Setting("hidden_size", "model.hidden"),
    Setting("ffn_hidden_size", "model.ffn"),
    Setting("num_attention_heads", "model.heads"),
    Setting("kv_channels", "model.head_dim"),
    Setting("group_query_attention", lambda r: r.model.kv_heads < r.model.heads, sections=_LM_ONLY),
    Setting(
        "num_query_groups",
        lambda r: r.model.kv_heads,
        codec=_only_if("--num-query-groups", lambda c: c["group_query_attention"]),
    ),
    Setting(
        "vocab_size",  # Bridge pads none that is given
        lambda r: r.model.padded_vocab or padded(r.model.vocab, r.layout.tp),
        "--padded-vocab-size",
        sections="model",
    ),
    Setting(
        "share_embeddings_and_output_weights",
        "model.tied",
        None,
        "--untie-embeddings-and-output-weights",
        sections="model",
    ),
    Setting(
        "seq_length",
        lambda r: r.training.seq,
        sections="dataset",  # Bridge's runner copies it to the model
        codec=_of_first_stack("seq-length"),
    ),
    Setting("decoder_seq_length", lambda r: r.training.decoder_seq, sections=_LM_ONLY),
    Setting("max_position_embeddings", "model.max_positions", sections=_LM_ONLY),
    Setting("position_embedding_type", None, sections="model"),
    Setting("rotary_base", "model.rope_theta", sections="model", applies=_has_rope),
    Setting("rotary_percent", "model.rope_fraction", sections="model", applies=_has_rope),
    Setting("rope_scaling", None, "--use-rope-scaling", sections="model"),
    # Commits before that release call themselves 0.20.0. They take the flag, and ignore it.
    Setting("rope_scaling_factor", None, sections="model", since="0.20.1"),
    Setting(
        "seq_len_interpolation_factor",
        None,
        "--rotary-seq-len-interpolation-factor",
        sections="model",
        since="0.19",
    ),
    _of_yarn("yarn_rotary_scaling_factor", "--rotary-scaling-factor"),
    _of_yarn("yarn_original_max_position_embeddings"),
    _of_yarn("yarn_beta_fast"),
    _of_yarn("yarn_beta_slow"),
    _of_yarn("yarn_mscale", "--mscale"),
    _of_yarn("yarn_mscale_all_dim", "--mscale-all-dim"),
    _of_yarn("yarn_correction_range_round_to_int")._replace(
        flag=None, off_flag="--no-yarn-correction-range-round-to-int"
    ),
    *(
        Setting(field, key, sections=_LM_ONLY, applies=_has_relative_positions)
        for field, key in (
            ("relative_attention_num_buckets", "model.relative_buckets"),
            ("relative_attention_max_distance", "model.relative_max_distance"),
        )
    ),
    Setting(
        "window_size",
        lambda r: (window := _window(r)) and pairs.window_size(window),
        codec=lambda x, *_: {"--window-size": x and "{},{}".format(*x)},
    ),
    frequency_setting(
        "window_attn_skip_freq", lambda r: _window(r) and layer_patterns.limited_frequency(r.model)
    ),
    Setting("softmax_scale", "model.attention_scale", None),
    Setting("normalization", lambda r: NORMALIZATIONS[r.model.norm]),
    Setting("layernorm_epsilon", "model.norm_eps", "--norm-epsilon", is_costed=False),
    Setting("layernorm_zero_centered_gamma", "model.zero_centered_norm", "--apply-layernorm-1p"),
    Setting("qk_layernorm", "model.qk_norm"),
    Setting("add_bias_linear", "model.ffn_bias", None, "--disable-bias-linear"),
    Setting(
        "add_qkv_bias",
        "model.qkv_bias",
        codec=_only_if("--add-qkv-bias", lambda c: not c["add_bias_linear"]),
    ),
    Setting("activation_func", _activation, codec=pairs.activation_flags),
    Setting("gated_linear_unit", lambda r: r.model.gated, None),
    Setting("bias_activation_fusion", "kernels.fused_activation", None),
    Setting("bias_dropout_fusion", "kernels.fused_bias_dropout", None, "--no-bias-dropout-fusion"),
    Setting(
        "bert_binary_head",
        "model.sentence_head",
        None,
        "--bert-no-binary-head",
        sections=_LM_ONLY,
        applies=lambda m: m.architecture == "encoder",
    ),
    Setting("hidden_dropout", "model.dropout"),
    Setting("attention_dropout", lambda r: r.model.score_dropout),
    Setting("init_method_std", "model.init_std", is_costed=False),
    _of_experts("num_moe_experts", lambda r: r.model.experts, "--num-experts"),
    _of_experts("moe_router_topk", "model.top_k"),
    _of_experts("moe_ffn_hidden_size", lambda r: r.model.active_ffn),
    _of_experts("moe_shared_expert_intermediate_size", lambda r: r.model.shared_expert_ffn or None),
    _of_experts(
        "moe_shared_expert_gate",
        lambda r: bool(r.model.shared_expert_ffn and r.model.shared_expert_gate),
    ),
    _of_experts("moe_router_pre_softmax", lambda r: pairs.softmax_comes_first(r.model)),
    _of_experts("moe_router_dtype", lambda _: "fp32"),
    # Balanced within each sequence, so that the loss does not depend on the layout.
    _of_experts("moe_router_load_balancing_type", lambda _: "seq_aux_loss"),
    _of_experts("moe_aux_loss_coeff", lambda r: r.training.expert_balance_loss),
    _of_experts("moe_token_dispatcher_type", features.dispatcher_type),
    _of_experts("moe_grouped_gemm", "kernels.grouped_gemm", codec=_grouped_gemm_flags),
    _of_experts("moe_permute_fusion", "kernels.fused_permute"),
)


def _fsdp_gradients(recipe: Recipe) -> str | None:
    """Return FSDP's type of gradients. From 0.17 on it ignores `grad_reduce_in_fp32`."""
    return "fp32" if recipe.layout.zero > 1 and recipe.training.grad_precision == "fp32" else None


def _layout_string(recipe: Recipe) -> str | None:
    model, chunks = recipe.model, recipe.chunk_layers
    if is_even(chunks) or model.hybrid_pattern:
        return None
    return layer_patterns.layout_string(chunks, model.mtp_layers, recipe.layout.mtp_before_loss)


LAYOUT = (
    Setting("tensor_model_parallel_size", "layout.tp"),
    Setting("sequence_parallel", "layout.sequence_parallel"),
    Setting("tp_comm_overlap", overlaps_tp_of),
    Setting("pipeline_model_parallel_size", "layout.pp"),
    Setting(
        "virtual_pipeline_model_parallel_size",
        lambda r: r.layout.vpp if r.layout.vpp > 1 else None,
        codec=_only_if(
            "--num-virtual-stages-per-pipeline-rank",
            lambda c: not (c["pipeline_model_parallel_layout"] or c["hybrid_layer_pattern"]),
        ),
    ),
    Setting("pipeline_model_parallel_layout", _layout_string),
    # With batched sends, two interleaved stages mix up their tensors without any error.
    Setting("overlap_p2p_comm", lambda r: r.layout.vpp > 1, None),
    Setting("batch_p2p_comm", lambda r: r.layout.vpp == 1, None),
    Setting("align_param_gather", lambda r: r.layout.vpp > 1, None, sections="ddp"),
    Setting("context_parallel_size", "layout.cp"),
    Setting(
        "cp_comm_type",
        lambda r: "a2a" if r.layout.cp > 1 and r.kernels.context_exchange == "all_to_all" else None,
    ),
    _of_experts("expert_model_parallel_size", "layout.ep"),
    _of_experts("expert_tensor_parallel_size", "layout.etp"),
    Setting("micro_batch_size", "layout.mbs", sections="train"),
    Setting(
        "global_batch_size",
        lambda r: r.training.gbs,
        sections="train",
        codec=_only_if("--global-batch-size", lambda c: not c["step_batch_size_schedule"]),
    ),
    # Bridge turns these on in both sections if either has them.
    Setting("use_distributed_optimizer", None, sections="optimizer ddp"),
    Setting("overlap_grad_reduce", "kernels.dp_overlap", sections="ddp"),
    Setting(
        "overlap_param_gather",
        lambda r: r.kernels.dp_overlap and r.layout.zero > 0,
        sections="optimizer ddp",
    ),
    Setting("use_megatron_fsdp", None, sections="ddp"),
    Setting("data_parallel_sharding_strategy", None, sections="ddp"),
    Setting("megatron_fsdp_main_grads_dtype", _fsdp_gradients, sections="ddp", since="0.17"),
    Setting(
        "gradient_accumulation_fusion",
        lambda r: False if r.layout.zero > 1 else None,
        None,
        "--no-gradient-accumulation-fusion",
    ),
    # Otherwise every rank builds its whole share of the model before FSDP shards it.
    Setting("init_model_with_meta_device", lambda r: r.layout.zero == 3 or None),
    Setting("recompute_granularity", None),
    Setting("recompute_method", None),
    Setting("recompute_num_layers", None),
    Setting("recompute_modules", features.recomputed_modules),
)


def _gradient_flags(in_fp32: bool, config: Config, _: str) -> FlagValues:
    """Return the flags of gradients, which by default are fp32 under bf16, and fp16 under fp16."""
    return {
        "--accumulate-allreduce-grads-in-fp32": in_fp32 and config["fp16"],
        "--grad-reduce-in-bf16": not in_fp32,
    }


def _fuses_rope(recipe: Recipe) -> bool:
    """Return whether RoPE is fused. Megatron has no such kernel for YaRN."""
    positions = pairs.position_config(recipe.model, recipe.launch.megatron)
    return bool(recipe.kernels.fused_rope) and positions["position_embedding_type"] == "rope"


_WITH_OPTIMIZER = "transformer optimizer"
PRECISION_AND_KERNELS = (
    # Naming the backend makes a job fail at once, where `auto` would run out of memory later.
    Setting("attention_backend", lambda r: None if r.cluster.gpu.is_cpu else r.kernels.attention),
    Setting(
        "apply_rope_fusion",
        _fuses_rope,
        codec=lambda x, c, _: {
            "--no-rope-fusion": not x and c["position_embedding_type"] == "rope"
        },
    ),
    Setting("cross_entropy_loss_fusion", lambda r: r.layout.loss != "plain"),
    Setting("bf16", lambda r: r.training.precision not in _DTYPES, sections=_WITH_OPTIMIZER),
    Setting("fp16", lambda r: r.training.precision == "fp16", sections=_WITH_OPTIMIZER),
    Setting(
        "params_dtype",
        lambda r: _DTYPES.get(r.training.precision, "bfloat16"),
        None,
        sections=_WITH_OPTIMIZER,
    ),
    Setting(
        "grad_reduce_in_fp32",
        lambda r: r.training.grad_precision == "fp32",
        sections="ddp",
        codec=_gradient_flags,
    ),
    Setting("fp8", features.fp8_format, "--fp8-format"),
    Setting("fp8_recipe", lambda r: r.kernels.fp8_recipe, sections=_WITH_OPTIMIZER),
    Setting("fp8_param", features.has_fp8_weights, None),
    Setting("fp8_param_gather", features.has_fp8_weights, sections="ddp"),
)


def _min_lr(recipe: Recipe) -> float:
    return float(f"{recipe.training.lr * recipe.training.schedule.min_lr_fraction:.12g}")


def _eval_iters(recipe: Recipe) -> int:
    return recipe.training.validation.batches if run_length.data_split(recipe)[2] else 0


def _log_interval(recipe: Recipe) -> int:
    return 10 if recipe.training.steps > run_length.SHORT_RUN_STEPS else 1


RUN = (
    *RUN_LENGTH,
    *GROWING_BATCH,
    *BRANCH,
    _of_run("lr", lambda r: r.training.lr, "optimizer"),
    _of_run("min_lr", _min_lr, "optimizer"),
    *RATE_SCHEDULE,
    _of_run("adam_beta1", "training.optimizer.beta1", "optimizer"),
    _of_run("adam_beta2", "training.optimizer.beta2", "optimizer"),
    _of_run("adam_eps", "training.optimizer.eps", "optimizer"),
    _of_run("weight_decay", "training.optimizer.weight_decay", "optimizer"),
    # Bridge's scheduler sets the weight decay at every step, by default to another.
    _of_run("start_weight_decay", "training.optimizer.weight_decay", "scheduler", None),
    _of_run("end_weight_decay", "training.optimizer.weight_decay", "scheduler", None),
    _of_run("clip_grad", "training.optimizer.clip_grad", "optimizer"),
    _of_run("seed", "training.seed", "rng"),
    _of_run("random_seed", "training.seed", "dataset", None),
    _of_run("split", lambda r: ",".join(map(str, run_length.data_split(r))), "dataset"),
    _of_run(
        "mask_prob",
        "training.mask_probability",
        _LM_ONLY,
        applies=lambda m: m.architecture != "decoder",
    ),
    # A short sample can have nothing masked, and then its loss is NaN.
    _of_run("short_seq_prob", lambda _: 0, _LM_ONLY, applies=lambda m: m.architecture != "decoder"),
    _of_run(
        "create_attention_mask",
        lambda r: r.model.architecture != "decoder",
        "dataset",
        None,
        off_flag="--no-create-attention-mask-in-dataloader",
    ),
    _of_run("eval_interval", lambda r: r.training.validation.every_steps, "validation"),
    _of_run("eval_iters", _eval_iters, "validation"),
    _of_run("save_interval", lambda r: r.training.checkpoints.every_steps, "checkpoint"),
    _of_run("exit_signal_handler", lambda _: True, "train"),  # save on SIGTERM
    _of_run("ckpt_format", None, "checkpoint"),
    # Each rank saves the optimizer's state as it holds it. The form that suits any layout gathers
    # a whole stage in fp32 on every GPU.
    _of_run("dist_ckpt_optim_fully_reshardable", lambda _: False, "checkpoint", None),
    _of_run("distributed_timeout_minutes", lambda _: run_length.TIMEOUT_MINUTES, "dist"),
    _of_run("log_interval", _log_interval, "logger"),
    _of_run("log_throughput", lambda r: r.model.architecture == "decoder", "logger"),
)

# What is built, and how.
PLANNED = (*MODEL, *ARCHITECTURE, *LAYOUT, *PRECISION_AND_KERNELS, *features.FEATURES)
SETTINGS = {setting.field: setting for setting in (*PLANNED, *RUN)}


def megatron_config(recipe: Recipe) -> Config:
    """Return the value of every setting."""
    recipe, layout = replace(recipe, kernels=kernels_of(recipe)), recipe.layout
    config = {field: setting.value_in(recipe) for field, setting in SETTINGS.items()}
    return {
        **config,
        "rotary_base": config["rotary_base"] and pairs.whole_if_possible(config["rotary_base"]),
        "qk_layernorm": config["qk_layernorm"] and not config["qk_l2_norm"],
        **pairs.position_config(recipe.model, recipe.launch.megatron),
        **pairs.zero_config(layout.zero),
        **muon_config(recipe),
        **pairs.recompute_config(layout.recompute, layout.recompute_layers),
    }


def section_of(config: Config, section: str) -> dict[str, Any]:
    """Return the values that are set of one section, such as the arguments of a config class."""
    return {
        field: value
        for field, value in config.items()
        if value is not None and section in SETTINGS[field].sections.split()
    }


def transformer_fields(config: Config) -> dict[str, Any]:
    """Return the arguments of TransformerConfig, or with latent attention MLATransformerConfig."""
    # That class has a RoPE base of its own, and a query latent unless it is told None.
    latent = ("rotary_base", "q_lora_rank") if config["multi_latent_attention"] else ()
    return section_of(config, TRANSFORMER) | {field: config[field] for field in latent}
