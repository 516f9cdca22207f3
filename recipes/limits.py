"""The kinds of value that a recipe's fields hold, each with its limits."""

from typing import Annotated

from configurator.fields import Printable, Range

MAX_GPUS = 2**20
MAX_GPUS_PER_NODE = 1024
MAX_LAYERS = 1024
MAX_BATCH = 2**20

Name = Annotated[str, Printable()]
Depth = Annotated[int, Range(1, MAX_LAYERS)]
DepthOrZero = Annotated[int, Range(0, MAX_LAYERS)]
Width = Annotated[int, Range(1, 2**20)]
WidthOrZero = Annotated[int, Range(0, 2**20)]
Heads = Annotated[int, Range(1, 4096)]
Vocabulary = Annotated[int, Range(2, 2**24)]
Length = Annotated[int, Range(1, 2**26)]
Degree = Annotated[int, Range(1, MAX_GPUS)]
Batch = Annotated[int, Range(1, MAX_BATCH)]
Steps = Annotated[int, Range(1, 10**12)]
StepsOrZero = Annotated[int, Range(0, 10**12)]
Share = Annotated[float, Range(0, 1)]
Probability = Annotated[float, Range(0, 0.9999)]
Small = Annotated[float, Range(1e-30, 1)]
Positive = Annotated[float, Range(1e-6, 10**12)]
Rate = Annotated[float, Range(0.001, 10**7)]
