"""Activation memory of transformers' own modules, which save more than Megatron's do."""

from typing import NamedTuple

import numpy as np

from configurator.blocks.ops import ETP, FP32_BYTES, TP, Block, Number, Scores
from configurator.blocks.stack import Layer
from configurator.cost import deepspeed
from configurator.cost.shard import Shard
from configurator.cost.stages import summed
from configurator.layouts.columns import FULL
from configurator.recipes.schema import Model


class PassBytes(NamedTuple):
    """Bytes of one micro-batch at its peak."""

    activations: Number
    logits: Number
    backward: Number  # what one layer's backward pass adds to the activations


def _norm_bytes(model: Model, stream_bytes: Number) -> Number:
    """Return the bytes that a norm saves per value. RMSNorm also keeps an fp32 copy."""
    scaled = FP32_BYTES if model.zero_centered_norm else stream_bytes
    return FP32_BYTES + scaled if model.norm == "rmsnorm" else scaled


def pass_bytes(shard: Shard, model: Model) -> PassBytes:
    job, value, casts = shard.job, shard.job.value_bytes, deepspeed.autocasts(shard)
    stream = np.where(casts, FP32_BYTES, value)
    casts = casts & (value < FP32_BYTES)
    norm, dropout, hidden = _norm_bytes(model, stream), model.dropout > 0, model.hidden

    def block_input(gemms: int) -> Number:
        """Return the bytes saved per token. Under autocast each GEMM casts the input again."""
        norms = 2 if model.norm_placement == "both" else 1
        return hidden * (norms * norm + value * np.where(casts, gemms, 1) + dropout)

    def attention(op: Scores) -> Number:
        query, key, keys = op.query.width, op.key.width, shard.length(op.key.rows)
        is_masked = 0 < op.window < keys
        # Given a mask, each KV head is first repeated for its queries.
        repeated = np.where(is_masked | np.logical_not(job.software.fused_attention), query, key)
        score = FP32_BYTES + value + op.dropout * (1 + value)
        scores = op.query.heads * np.where(job.software.fused_attention, FP32_BYTES, score * keys)
        per_query = block_input(3) + (3 * value + model.qk_norm * norm) * query
        per_query = per_query + scores + is_masked * value * keys
        per_key = 2 * value * repeated + model.qk_norm * norm * key
        return shard.rows(op.query) * per_query + shard.rows(op.key) * per_key

    def ffn(block: Block) -> Number:
        """Return the bytes that an FFN saves per token."""
        # An encoder-decoder also drops values between the two GEMMs.
        inner = value * (2 + 2 * model.gated) + (model.decoder_layers > 0) * dropout * (1 + value)
        # Autocast leaves the experts' grouped GEMMs in fp32. The router keeps three fp32 rows.
        expert = stream * ((2 + 2 * model.gated) * sum(block.input_widths(ETP)) + 2 * hidden)
        routed = model.top_k * (expert + value * hidden) + 3 * FP32_BYTES * model.experts
        return block_input(1 + model.gated) + inner * sum(block.input_widths(TP)) + routed

    def saved(layer: Layer) -> Number:
        *attentions, last = layer.blocks
        total = sum(attention(op) for block in attentions for op in block.scores)
        # Autocast keeps a 16-bit copy of each weight for as long as the activations.
        copies = casts * value * shard.parameters(layer.ops).total
        return total + shard.rows(layer.input) * ffn(last) + copies

    def working(layer: Layer) -> Number:
        *attentions, last = layer.blocks
        routed = model.top_k * max([hidden, *last.input_widths(ETP)])
        widest = 2 * value * max([routed, *last.input_widths(TP)]) + 2 * FP32_BYTES * hidden
        ops = (op for block in attentions for op in block.scores)
        scores = np.max([op.query.heads * shard.length(op.key.rows) for op in ops] or [0], axis=0)
        unfused = np.where(job.software.fused_attention, 0, 2 * FP32_BYTES * scores)
        return shard.rows(layer.input) * np.maximum(widest, unfused)

    kinds, output = job.stack.kinds, job.stack.output_layer
    recomputes, is_bert = shard.layouts.recompute == FULL, model.architecture == "encoder"
    kept = [np.where(recomputes, stream * shard.values(x.input), saved(x)) for x in kinds]
    backward = np.max([working(x) + recomputes * saved(x) for x in kinds], axis=0)
    closing = shard.values(output.input) * (norm + value * (1 + 3 * is_bert))
    closing = closing + casts * value * shard.word_parameters
    # The loss's backward pass has the log-softmax and two gradients at once; but for BERT, in fp32.
    logit_bytes = 3 * (stream if is_bert else FP32_BYTES)
    return PassBytes(
        activations=summed(job.stack.counts, kept) + closing,
        logits=shard.values(output.output) * logit_bytes,
        backward=backward + stream * shard.word_parameters,
    )
