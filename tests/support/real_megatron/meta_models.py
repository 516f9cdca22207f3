"""Build Megatron's real models on the meta device, as its pretrain scripts do. Only for worker.py.

Local layers replace Transformer Engine's: they hold the same parameters.
"""

import contextlib
import copy
from unittest import mock

import stand_ins
import torch
from megatron.core import parallel_state
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.T5 import T5Model, t5_spec
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.torch_norm import WrappedTorchNorm


def build_gpt(args, config, vp_stage, **shared):
    """Follows gpt_builders.py."""
    if args.mtp_num_layers or args.spec:
        raise NotImplementedError("this harness builds neither --mtp-num-layers nor --spec")
    if args.num_experts:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(
            config,
            use_transformer_engine=False,
            normalization=args.normalization,
            qk_l2_norm=args.qk_l2_norm,
            vp_stage=vp_stage,
        )
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(
            qk_layernorm=args.qk_layernorm,
            multi_latent_attention=args.multi_latent_attention,
            normalization=args.normalization,
        )
    return GPTModel(
        config,
        spec,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        vp_stage=vp_stage,
        **shared,
    )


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
        mock.patch.object(torch.Tensor, "cuda", lambda self, *args, **kwargs: self),
        meta,
    ):
        yield


def stage_parameters(entry, args, config):
    """The parameters on the first rank of each pipeline stage, over all its virtual chunks."""
    if args.padded_vocab_size is None:
        raise ValueError("building needs --padded-vocab-size, as no tokenizer is loaded")
    config = changed(
        config,
        use_cpu_initialization=True,
        perform_initialization=False,
        attention_backend=AttnBackend.local,
        gradient_accumulation_fusion=False,  # needs Apex
        moe_grouped_gemm=False,  # needs Transformer Engine
        moe_permute_fusion=False,  # keeps its indices on "cuda"
    )
    with stand_ins.process_groups(args):
        ranks = torch.distributed.get_process_group_ranks(
            parallel_state.get_pipeline_model_parallel_group()
        )
    counts = []
    for rank in ranks:
        with stand_ins.process_groups(args, rank), meta_device():
            chunks = [build_chunk(entry, args, config, v) for v in stand_ins.virtual_stages(config)]
        counts.append(sum(weight.numel() for chunk in chunks for weight in chunk.parameters()))
    return counts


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
