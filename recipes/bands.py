"""Width, heads and peak learning rate by size: the figures of NVIDIA NeMo's Auto Configurator."""

from typing import NamedTuple


class Band(NamedTuple):
    """The shape and learning rate of models up to a size."""

    limit_billions: float
    hidden: int
    heads: int
    lr: float
    ffn: int | None = None  # None: the family's own ratio
    head_dim: int | None = None  # None: hidden / heads
    includes_limit: bool = False

    def holds(self, billions: float) -> bool:
        return billions < self.limit_billions or (
            self.includes_limit and billions == self.limit_billions
        )


DECODER_BANDS = (
    Band(0.25, 768, 12, 6e-4),
    Band(0.5, 1024, 16, 3e-4),
    Band(1, 1536, 16, 2.5e-4),
    Band(2, 2048, 16, 2e-4),
    Band(3, 2560, 32, 1.6e-4),
    Band(4.5, 3072, 32, 1.4e-4),
    Band(8, 4096, 32, 1.2e-4),
    Band(15, 5120, 40, 1e-4),
    Band(25, 6144, 48, 1e-4),
    Band(52, 8192, 64, 0.8e-4),
    Band(105, 10240, 80, 0.7e-4),
    Band(205, 12288, 96, 0.6e-4),
    Band(405, 20480, 128, 0.5e-4),
    Band(805, 20480, 128, 0.4e-4),
    Band(1105, 25600, 160, 0.3e-4),
)


def bands_with_head_dim(head_dim: int) -> tuple[Band, ...]:
    """Return the decoders' bands with heads of one size, and enough of them to span the width."""
    return tuple(
        band._replace(heads=max(band.heads, band.hidden // head_dim), head_dim=head_dim)
        for band in DECODER_BANDS
    )


BERT_BANDS = (
    Band(0.25, 768, 12, 2e-4),
    Band(0.5, 1024, 16, 2e-4),
    Band(1, 1536, 16, 1e-4),
    Band(2, 2048, 16, 1e-4),
    Band(4.5, 2560, 32, 1e-4),
    Band(8, 4096, 32, 1e-4),
    Band(15, 5120, 40, 1e-4),
    Band(25, 6144, 48, 1e-4, includes_limit=True),
    Band(46.5, 7680, 48, 1e-4, includes_limit=True),
    Band(165.5, 9216, 96, 1e-4, includes_limit=True),
    Band(250.5, 12288, 96, 1e-4, includes_limit=True),
)

T5_BANDS = (
    Band(0.1, 512, 6, 1e-4, 1024, 64),
    Band(0.4, 768, 12, 1e-4, 2048, 64),
    Band(1, 1024, 16, 1e-4, 2816, 64),
    Band(5, 2048, 32, 1e-4, 5120, 64),
    Band(15, 4096, 64, 1e-4, 10240, 64),
    Band(25.9, 5120, 80, 1e-4, 10880, 64),
    Band(43, 6144, 96, 1e-4, 10880, 64),
    Band(85.5, 6144, 96, 1e-4, 16384, 64, includes_limit=True),
    Band(165.5, 7680, 96, 1e-4, 20480, 64, includes_limit=True),
    Band(250, 12288, 96, 1e-4, 32768, 64, includes_limit=True),
)

# mT5's large vocabulary moves the three smallest bands up.
MT5_BANDS = (
    T5_BANDS[0]._replace(limit_billions=0.25),
    T5_BANDS[1]._replace(limit_billions=0.5),
    T5_BANDS[2]._replace(limit_billions=1.2),
    *T5_BANDS[3:],
)
