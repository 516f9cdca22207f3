"""The operations that blocks are made of. Their shapes are global, independent of the layout.

An op's `saved` is the bytes that stay in memory until the backward pass for each value of its
output. Its `module` has Megatron's names for the parts around it that selective recomputation can
run again, outermost first: "moe moe_act". Recomputing a module repeats its ops' forward pass, and
frees what they save. Its `offload` is Megatron's name for the group that sends that to the host.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

Number = Any  # one value, or a column with one for each layout or job
FP32_BYTES = 4
# What recompute=selective runs again unless told: the first, and with grouped experts all three.
SELECTIVE_MODULES = ("core_attn", "layernorm", "moe_act")
FP4_BYTES = 1 / 2 + 1 / 16  # NVFP4 has a scale of one byte for 16 values

# What a tensor has a row for: each token of a sequence, or each that reaches the experts.
SEQ, DECODER_SEQ, ROUTED = "seq", "decoder_seq", "routed"

# How a tensor is split among GPUs.
WHOLE = "whole"
SP = "sp"  # its rows, over tp, with sequence parallelism
GATHERED = "gathered"  # the rows that sequence parallelism leaves with the other ranks
TP = "tp"  # its width, over tp
KV_HEADS = "kv_heads"  # likewise, but ranks repeat a head rather than split it
VOCAB = "vocab"  # likewise, after padding
ETP = "etp"  # its width, over etp
ETP_ONLY = "etp_only"  # likewise, of a weight that all experts share

# What a collective does going forward. Going backward it does the reverse.
ALL_GATHER, REDUCE_SCATTER = "all_gather", "reduce_scatter"  # over tp
TO_EXPERTS_AND_BACK = "to_experts_and_back"  # over ep and etp


class Execution(NamedTuple):
    """The job's choices that change what ops move and save, but not their shapes."""

    value_bytes: int = 2  # of a weight or an activation
    fp8: bool = False  # the layers' GEMMs are quantized: to 8 bits, or with `fp4` to 4
    fp4: bool = False
    fused_activation: bool = True
    grouped_gemm: bool = True
    lora_rank: int = 0  # above 0, only adapters of this rank are trained
    lora_targets: tuple[str, ...] = ()  # the names of GEMMs, whole or after their last dot
    # Adapters are spread over GPUs as Bridge does it. Rows of run tables that name no targets come
    # from several frameworks, and are costed with whole adapters that cause no traffic.
    splits_adapters: bool = False

    def adapts(self, linear: str) -> bool:
        return linear in self.lora_targets or linear.rpartition(".")[2] in self.lora_targets

    def input_bytes(self, linear: str) -> float:
        """Return the bytes that the GEMM of this name saves of each value of its input.

        Only the weight's gradient needs them. An adapter is never quantized.
        """
        if self.lora_rank:
            return self.value_bytes * self.adapts(linear)
        return FP4_BYTES if self.fp4 else self.value_bytes - self.fp8


class Tensor(NamedTuple):
    rows: str
    width: Number
    split: str
    heads: Number = 1  # that make up its width
    top_k: Number = 1  # rows for each token


class Linear(NamedTuple):
    """A GEMM with one weight, or with one weight per expert if its rows are routed."""

    name: str  # Megatron's, and different for weights of different shapes
    input: Tensor
    output: Tensor
    bias: Number = False
    fp8: Number = False
    experts: Number = 1
    tied: Number = False  # its weight is another op's: as a rule, the word embeddings
    timed: bool = True
    saved: Number = 0
    module: str = ""
    offload: str = ""
    trained: Number = True  # if not, the backward pass has one GEMM in place of two
    weight_split: str = ""  # where it is not that of the input and the output


class Scores(NamedTuple):
    """Attention between queries and keys. What it saves depends on the kernel and on cp."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    causal: Number
    window: Number  # the most keys that a query sees; 0: all
    dropout: Number
    chunked: Number = False  # a query sees only the keys of its own window-sized chunk
    module: str = "core_attn"
    input_module: str = ""  # whose recomputation frees the queries, keys and values


class Scan(NamedTuple):
    """A recurrence along the sequence, run a chunk of tokens at a time."""

    input: Tensor  # its `heads` are groups, whose keys and queries several output heads share
    output: Tensor
    multiply_adds: Number  # for each token, going forward
    state_values: Number  # for each token: the states between chunks, which exist for a moment
    saved: Number = 0
    module: str = ""


class Elementwise(NamedTuple):
    """Work that is bound by memory bandwidth."""

    name: str
    output: Tensor
    passes: Number = 0  # values read and written going forward, for each value of the output
    parameters: Number = 0  # which every GPU holds whole
    saved: Number = 0
    module: str = ""
    split_parameters: Number = 0  # which tp splits
    buffers: Number = 0  # which are not trained, but which transformers counts as parameters
    offload: str = ""
    trained: Number = True


class Lookup(NamedTuple):
    """An embedding lookup: one row of the word embeddings for each token."""

    input: Tensor  # as if it were one-hot
    output: Tensor
    tied: Number = False  # it uses the table of an earlier lookup
    module: str = ""
    trained: Number = True


class Collective(NamedTuple):
    pattern: str
    tensor: Tensor
    fp8: Number = False  # whether its all-gathers feed fp8 GEMMs
    gathers_again: Number = False  # going backward, since only a share of the rows was saved
    experts: Number = 1
    module: str = ""


Op = Linear | Scores | Scan | Elementwise | Lookup | Collective


def within(module: str, ops: Iterable[Op]) -> list[Op]:
    """Return the ops tagged as belonging to `module`, for selective recomputation."""
    return [op._replace(module=f"{module} {op.module}".strip()) for op in ops]


def offloaded_as(group: str, ops: Iterable[Op]) -> list[Op]:
    """Return the ops tagged as belonging to `group`, for activation offloading."""
    return [x._replace(offload=group) if isinstance(x, Linear | Elementwise) else x for x in ops]


class Block(NamedTuple):
    role: str  # such as "attention" or "experts"; rules are named after it
    ops: tuple[Op, ...]

    @property
    def linears(self) -> list[Linear]:
        return [op for op in self.ops if isinstance(op, Linear)]

    @property
    def scores(self) -> list[Scores]:
        return [op for op in self.ops if isinstance(op, Scores)]

    @property
    def scans(self) -> list[Scan]:
        return [op for op in self.ops if isinstance(op, Scan)]

    def input_widths(self, split: str) -> list[Number]:
        """Return the widths of the GEMM inputs that have this `split`."""
        return [op.input.width for op in self.linears if op.input.split == split]
