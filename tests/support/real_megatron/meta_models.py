"""Build Megatron's real models on the meta device, as its pretrain scripts do. Only for worker.py.

Decoders are built from Transformer Engine's specs, with engine_layers.py. BERT and T5 take local
layers, which hold the same parameters.
"""

import contextlib
import copy
from unittest import mock

import engine_layers
import stand_ins
import torch
from megatron.core import parallel_state
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.gpt import gpt_layer_specs as specs
from megatron.core.models.T5 import T5Model, t5_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.torch_norm import WrappedTorchNorm


def by_own_builder(kind, args, config, vp_stage, shared, **changes):
    """Build as the scripts do from 0.19 on, whose builders are in the wheel."""
    from megatron.training import argument_utils

    model_config = getattr(argument_utils, f"{kind}_config_from_args")(args, config)
    vars(model_config).update(changes)
    return model_config.get_builder_cls()(model_config).build_model(
        ProcessGroupCollection.use_mpu_process_groups(),
        shared["pre_process"],
        shared["post_process"],
        vp_stage,
    )


def positions(args):
    names = ("position_embedding_type", "rotary_percent", "rotary_base")
    return {name: getattr(args, name) for name in names}


def build_gpt(args, config, vp_stage, **shared):
    """Follows gpt_builders.py of 0.16 to 0.18."""
    if stand_ins.release_series() >= (0, 19):
        return by_own_builder("gpt", args, config, vp_stage, shared)
    if args.spec:
        raise NotImplementedError("this harness builds --spec only for hybrids")
    use_te = args.transformer_impl == "transformer_engine"
    block = {"normalization": args.normalization, "qk_l2_norm": args.qk_l2_norm}
    block |= {"use_transformer_engine": use_te, "vp_stage": vp_stage}
    layer = args.num_experts, args.moe_grouped_gemm, args.qk_layernorm, args.multi_latent_attention

    def layer_spec():
        if use_te:
            return specs.get_gpt_layer_with_transformer_engine_spec(
                *layer, qk_l2_norm=args.qk_l2_norm
            )
        return specs.get_gpt_layer_local_spec(*layer, normalization=args.normalization)

    if args.experimental_attention_variant:
        spec = variants.get_transformer_block_with_experimental_attention_variant_spec(
            config, vp_stage
        )
    else:
        spec = (
            specs.get_gpt_decoder_block_spec(config, **block) if args.num_experts else layer_spec()
        )
    mtp_spec = None
    if args.mtp_num_layers is not None:
        is_empty = getattr(spec, "layer_specs", None) == []
        last = layer_spec() if is_empty else specs.get_gpt_decoder_layer_specs(config, **block)[-1]
        mtp_spec = specs.get_gpt_mtp_block_spec(config, last, use_te, vp_stage=vp_stage)
    return GPTModel(
        config,
        spec,
        rope_scaling=args.use_rope_scaling,
        mtp_block_spec=mtp_spec,
        vp_stage=vp_stage,
        **positions(args),
        **shared,
    )


def build_hybrid(args, config, vp_stage, **shared):
    """Follows mamba_builders.py of 0.16 and 0.17, and hybrid_builders.py of 0.18."""
    series, stack = stand_ins.release_series(), args.spec and engine_layers.stock_spec(*args.spec)
    if series >= (0, 19):
        name = "megatron.core.models.hybrid.hybrid_layer_specs"
        stack = stack or engine_layers.stock_spec(name, "hybrid_stack_spec")
        return by_own_builder("hybrid", args, config, vp_stage, shared, hybrid_stack_spec=stack)
    if not stack:
        raise ValueError("You must provide a valid layer spec via --spec")
    if series == (0, 16):
        names = ("hybrid_attention_ratio", "hybrid_mlp_ratio", "hybrid_override_pattern")
        pattern = {name: getattr(args, name) for name in names}
    else:
        pattern = {"hybrid_layer_pattern": args.hybrid_layer_pattern, "vp_stage": vp_stage}
    from megatron.core.models.mamba import MambaModel

    return MambaModel(config, stack, **pattern, **positions(args), **shared)


def build_bert(args, config, vp_stage, **shared):
    """Follows pretrain_bert.py, which does not pass --position-embedding-type on."""
    return BertModel(
        config,
        num_tokentypes=2 if args.bert_binary_head else 0,
        transformer_layer_spec=bert_layer_local_spec,
        add_binary_head=args.bert_binary_head,
        vp_stage=vp_stage,
        **shared,
    )


def build_t5(args, config, vp_stage, **shared):
    """Follows pretrain_t5.py, which takes the decoder's depth from config.num_layers."""
    encoder_config = copy.deepcopy(config)
    encoder_config.num_layers = args.encoder_num_layers
    encoder = t5_spec.get_t5_encoder_with_local_block_spec(encoder_config.num_layers)
    decoder = t5_spec.get_t5_decoder_with_local_block_spec(config.num_layers)
    # Both blocks end in a TENorm, which is None without Transformer Engine: it would be left out.
    encoder.layer_norm = decoder.layer_norm = WrappedTorchNorm
    return T5Model(
        config,
        encoder_config,
        encoder,
        decoder,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        relative_attention_num_buckets=args.relative_attention_num_buckets,
        relative_attention_max_distance=args.relative_attention_max_distance,
        **shared,
    )


BUILDERS = {"gpt": build_gpt, "bert": build_bert, "t5": build_t5}
BUILDERS |= dict.fromkeys(("mamba", "hybrid"), build_hybrid)


def changed(config, **fields):
    config = copy.copy(config)
    vars(config).update(fields)
    return config


@contextlib.contextmanager
def meta_device():
    """Lift the limits that the local layers have and Transformer Engine's do not."""
    stock_norm, stock_attention = WrappedTorchNorm.__new__, DotProductAttention.__init__

    def norm(cls, config, *args, **kwargs):
        plain = changed(
            config,
            sequence_parallel=False,
            persist_layer_norm=False,
            layernorm_zero_centered_gamma=False,
        )
        return stock_norm(cls, plain, *args, **kwargs)

    def attention(self, config, *args, **kwargs):
        stock_attention(self, changed(config, context_parallel_size=1), *args, **kwargs)

    meta = torch.device("meta")
    with (
        mock.patch.object(WrappedTorchNorm, "__new__", norm),
        mock.patch.object(DotProductAttention, "__init__", attention),
        mock.patch.multiple(torch.cuda, current_device=lambda: meta, Stream=mock.Mock),
        mock.patch.object(YarnRotaryEmbedding, "forward", mock.Mock()),  # it fills a cache at once
        mock.patch.object(YarnRotaryEmbedding, "_set_cos_sin_cache", mock.Mock()),
        mock.patch.object(torch.Tensor, "cuda", lambda self, *args, **kwargs: self),
        meta,
    ):
        yield


def built_stages(entry, args, config):
    """Return the chunks of the first rank of each pipeline stage."""
    if args.padded_vocab_size is None:
        raise ValueError("building needs --padded-vocab-size, as no tokenizer is loaded")
    config = changed(
        config,
        use_cpu_initialization=True,
        perform_initialization=False,
        gradient_accumulation_fusion=False,  # needs Apex
        moe_permute_fusion=False,  # keeps its indices on "cuda"
    )
    is_local = entry in ("bert", "t5") or args.transformer_impl == "local"
    if is_local:
        config = changed(config, attention_backend=AttnBackend.local, moe_grouped_gemm=False)
    with stand_ins.process_groups(args):
        ranks = torch.distributed.get_process_group_ranks(
            parallel_state.get_pipeline_model_parallel_group()
        )
    stages = []
    with contextlib.nullcontext() if is_local else engine_layers.installed():
        for rank in ranks:
            with stand_ins.process_groups(args, rank), meta_device():
                chunks = stand_ins.virtual_stages(config)
                stages.append([build_chunk(entry, args, config, v) for v in chunks])
    return stages


def stage_parameters(stages):
    return [sum(x.numel() for chunk in chunks for x in chunk.parameters()) for chunks in stages]


def described_layers(stages):
    """Return what each layer is, in the order of a micro-batch, without prediction layers."""
    in_order = (chunk for chunks in zip(*stages, strict=True) for chunk in chunks)
    return [describe_layer(chunk, x) for chunk in in_order for x in chunk.decoder.layers]


def describe_layer(chunk, layer):
    attention = getattr(layer, "self_attention", None)
    core, rope = (getattr(attention, name, None) for name in ("core_attention", "rotary_pos_emb"))
    skips_rope = (x := layer.config.no_rope_freq) and x[layer.layer_number - 1]
    rope = rope or (None if skips_rope or not core else getattr(chunk, "rotary_pos_emb", None))
    parts = (getattr(layer, name, None) for name in ("mixer", "self_attention", "mlp"))
    return {
        "parts": [name for x in parts if x and (name := type(x).__name__) != "IdentityOp"],
        "softmax_scale": getattr(core, "softmax_scale", None),
        "window": getattr(core, "window", None),
        "rope": rope and {x: y for x, y in vars(rope).items() if isinstance(y, int | float)},
    }


def build_chunk(entry, args, config, vp_stage):
    position = {"ignore_virtual": False, "vp_stage": vp_stage}
    return BUILDERS[entry](
        args,
        config,
        vp_stage,
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(**position),
        post_process=parallel_state.is_pipeline_last_stage(**position),
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
    )
