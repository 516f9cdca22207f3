"""A whole model: its distinct kinds of layer, their order, the embedding and the output head."""

import functools
from typing import NamedTuple

from configurator.blocks.attention import cross_attention, self_attention
from configurator.blocks.embedding import embedding
from configurator.blocks.experts import experts
from configurator.blocks.gated_delta import gated_delta
from configurator.blocks.head import head
from configurator.blocks.latent_attention import latent_attention
from configurator.blocks.lora import adapted
from configurator.blocks.mamba import mamba
from configurator.blocks.mlp import mlp
from configurator.blocks.mtp import MTP, mtp_join
from configurator.blocks.ops import (
    DECODER_SEQ,
    ROUTED,
    SEQ,
    Block,
    Collective,
    Execution,
    Linear,
    Number,
    Op,
    Tensor,
)
from configurator.blocks.sublayer import hidden_states
from configurator.recipes.layers import (
    EXPERTS,
    GATED_DELTA,
    MAMBA,
    WINDOW,
    LayerKind,
    layer_kinds,
    mtp_kinds,
)
from configurator.recipes.schema import Model

Order = tuple[int, ...]  # for each layer, the number of its kind
_PLAIN = Execution()


class Layer(NamedTuple):
    input: Tensor
    blocks: tuple[Block, ...]
    uses: Number = 1  # how many layers of this kind share one set of weights

    @property
    def is_mtp(self) -> bool:
        return self.blocks[0].role == MTP

    @property
    def ops(self) -> list[Op]:
        return [op for block in self.blocks for op in block.ops]

    @property
    def expert_exchanges(self) -> list[Collective]:
        ops = (op for block in self.blocks if block.role == EXPERTS for op in block.ops)
        return [x for x in ops if isinstance(x, Collective) and x.tensor.rows == ROUTED]

    @property
    def to_experts(self) -> Collective | None:
        return next(iter(self.expert_exchanges), None)


class Stack(NamedTuple):
    """A model's layers, between the embedding (`first`) and the output head (`last`).

    In `order`, an encoder's layers come before its decoder's. Multi-token prediction layers are the
    last of the `kinds`, and are not in `order`.
    """

    kinds: tuple[Layer, ...]
    order: Order
    first: Block
    last: Block
    mtp_layers: Number = 0
    layer_count: Number = 0  # of `order`, which jobs that are costed together do not keep

    @property
    def has_mtp(self) -> bool:
        return self.kinds[-1].is_mtp

    @property
    def has_experts(self) -> bool:
        return self.to_experts is not None

    @property
    def to_experts(self) -> Collective | None:
        """The exchange of tokens, which is the same in every layer that has experts."""
        return next((x.to_experts for x in self.kinds if x.to_experts), None)

    @property
    def is_mixed(self) -> bool:
        """Whether the layers that a pipeline splits are of more than one kind."""
        return sum(layer.input.rows == SEQ for layer in self.kinds) > 1

    @property
    def counts(self) -> list[int]:
        """The number of layers of each kind."""
        kinds = enumerate(self.kinds)
        return [self.mtp_layers if x.is_mtp else self.order.count(kind) for kind, x in kinds]

    @property
    def depth(self) -> int:
        """The number of layers that a pipeline splits. For an encoder-decoder, the encoder's."""
        return sum(self.kinds[kind].input.rows == SEQ for kind in self.order)

    @property
    def layer_blocks(self) -> list[Block]:
        return [block for layer in self.kinds for block in layer.blocks]

    @property
    def hidden_states(self) -> Tensor:
        """What one pipeline stage sends to the next."""
        return self.kinds[0].input

    @property
    def output_layer(self) -> Linear:
        return self.last.linears[-1]


@functools.lru_cache(maxsize=1024)
def stack_of(model: Model, how: Execution = _PLAIN) -> Stack:
    has_decoder_only = model.architecture == "decoder"
    kinds, order = _decoder(model, how) if has_decoder_only else _with_encoder(model, how)
    rows = kinds[order[-1]].input.rows
    if model.mtp_layers:
        blocks = [block for kind in mtp_kinds(model) for block in _blocks(model, how, kind)]
        uses = model.mtp_layers if model.mtp_shared else 1
        kinds += (Layer(hidden_states(model, SEQ), (mtp_join(model, how), *blocks), uses),)
    kinds = tuple(x._replace(blocks=tuple(adapted(y, how) for y in x.blocks)) for x in kinds)
    # Equal blocks become one object, which is then priced only once.
    shared: dict[Block, Block] = {}
    kinds = tuple(
        x._replace(blocks=tuple(map(shared.setdefault, x.blocks, x.blocks))) for x in kinds
    )
    first, last = adapted(embedding(model, rows), how), adapted(head(model, how, rows), how)
    return Stack(kinds, order, first, last, model.mtp_layers, len(order))


def _decoder(model: Model, how: Execution) -> tuple[tuple[Layer, ...], Order]:
    each = layer_kinds(model)
    distinct = list(dict.fromkeys(each))
    kinds = tuple(Layer(hidden_states(model, SEQ), _blocks(model, how, x)) for x in distinct)
    return kinds, tuple(map(distinct.index, each))


def _blocks(model: Model, how: Execution, kind: LayerKind) -> tuple[Block, ...]:
    blocks = [_mixer(model, how, kind)] if kind.mixer else []
    if kind.ffn:
        blocks.append(experts(model, how) if kind.ffn == EXPERTS else mlp(model, how, SEQ))
    return tuple(blocks)


def _mixer(model: Model, how: Execution, kind: LayerKind) -> Block:
    if model.mamba and kind.mixer == MAMBA:
        return mamba(model, how, model.mamba)
    if model.gated_delta and kind.mixer == GATED_DELTA:
        return gated_delta(model, how, model.gated_delta)
    if model.latent_attention:
        return latent_attention(model, how, model.latent_attention, has_indexer=kind.has_indexer)
    window = (model.sliding_window or 0) * (kind.mixer == WINDOW)
    return self_attention(model, how, SEQ, causal=True, rope=kind.rope, window=window)


def _with_encoder(model: Model, how: Execution) -> tuple[tuple[Layer, ...], Order]:
    rope = model.position == "rope"
    attention = self_attention(model, how, SEQ, causal=False, rope=rope)
    encoder = Layer(hidden_states(model, SEQ), (attention, mlp(model, how, SEQ)))
    if model.architecture == "encoder":
        return (encoder,), (0,) * model.layers
    blocks = (
        self_attention(model, how, DECODER_SEQ, causal=True, rope=rope),
        cross_attention(model, how),
        mlp(model, how, DECODER_SEQ),
    )
    decoder = Layer(hidden_states(model, DECODER_SEQ), blocks)
    return (encoder, decoder), (0,) * model.layers + (1,) * model.decoder_layers
