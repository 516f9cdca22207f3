"""A whole model: its distinct kinds of layer, which one stands where, and its two ends."""

import functools
from typing import NamedTuple

from configurator.blocks.attention import cross_attention, self_attention
from configurator.blocks.embedding import embedding
from configurator.blocks.experts import experts
from configurator.blocks.head import head
from configurator.blocks.mlp import mlp
from configurator.blocks.ops import DECODER_SEQ, SEQ, Block, Execution, Linear, Op, Tensor
from configurator.blocks.sublayer import hidden_states
from configurator.recipes.schema import Model

Order = tuple[int, ...]  # for each layer, the number of its kind
_PLAIN = Execution()


class Layer(NamedTuple):
    input: Tensor
    blocks: tuple[Block, ...]

    @property
    def ops(self) -> list[Op]:
        return [op for block in self.blocks for op in block.ops]


class Stack(NamedTuple):
    """An encoder's layers come first in `order`, and then its decoder's."""

    kinds: tuple[Layer, ...]
    order: Order
    first: Block
    last: Block

    @property
    def counts(self) -> list[int]:
        """The number of layers of each kind."""
        return [self.order.count(kind) for kind in range(len(self.kinds))]

    @property
    def depth(self) -> int:
        """The layers that a pipeline's split counts: of an encoder-decoder, the encoder's."""
        kinds = zip(self.counts, self.kinds, strict=True)
        return sum(count for count, layer in kinds if layer.input.rows == SEQ)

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
    kinds, order = _kinds_and_order(model, how)
    rows = kinds[order[-1]].input.rows
    return Stack(kinds, order, embedding(model, rows), head(model, how, rows))


def _kinds_and_order(model: Model, how: Execution) -> tuple[tuple[Layer, ...], Order]:
    def layer(*, causal: bool, window: int = 0) -> Layer:
        attention = self_attention(model, how, SEQ, causal=causal, window=window)
        ffn = experts(model, how) if model.experts else mlp(model, how, SEQ)
        return Layer(hidden_states(model, SEQ), (attention, ffn))

    if model.architecture == "encoder":
        return (layer(causal=False),), (0,) * model.layers
    if model.architecture == "encoder_decoder":
        blocks = (
            self_attention(model, how, DECODER_SEQ, causal=True),
            cross_attention(model, how),
            mlp(model, how, DECODER_SEQ),
        )
        decoder = Layer(hidden_states(model, DECODER_SEQ), blocks)
        return (layer(causal=False), decoder), (0,) * model.layers + (1,) * model.decoder_layers
    windows = [_window(model, number) for number in range(1, model.layers + 1)]
    distinct = list(dict.fromkeys(windows))
    kinds = tuple(layer(causal=True, window=window) for window in distinct)
    return kinds, tuple(map(distinct.index, windows))


def _window(model: Model, number: int) -> int:
    """Return the window of a layer, or 0 if it has none. Layers count from 1, as in Megatron."""
    sees_all = model.full_attention_every and number % model.full_attention_every == 0
    return 0 if sees_all else model.sliding_window or 0
