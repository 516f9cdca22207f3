"""NeMo's rule of thumb: training costs 8 FLOPs a parameter and token, at a stated rate."""

import math
from numbers import Real

from configurator.errors import InputError
from configurator.recipes.catalog import family_named

FLOPS_PER_PARAMETER_AND_TOKEN = 8
SECONDS_PER_DAY = 86400


def _require_positive(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(f"{name}={value!r} must be a number above 0.")


def days_per_billion_parameters(gpus: float, tflops: float, tokens_billions: float) -> float:
    flops = FLOPS_PER_PARAMETER_AND_TOKEN * 1e9 * tokens_billions * 1e9
    return float(flops) / (float(gpus) * float(tflops) * 1e12) / SECONDS_PER_DAY


def estimate_training_time(
    model_size_in_b: float,
    gpu_count: int,
    tflops_per_gpu: float,
    num_tokens_in_b: float,
    model_name: str = "gpt3",
) -> float:
    """Return the days to train, to two decimals. `model_name` is a family."""
    _require_positive(
        model_size_in_b=model_size_in_b,
        gpu_count=gpu_count,
        tflops_per_gpu=tflops_per_gpu,
        num_tokens_in_b=num_tokens_in_b,
    )
    days = model_size_in_b * days_per_billion_parameters(gpu_count, tflops_per_gpu, num_tokens_in_b)
    return round(days * family_named(model_name).budget_days_factor, 2)


def calculate_model_size(
    gpu_count: int,
    max_training_days: float,
    model_size_in_b: float | None = None,
    tflops_per_gpu: float = 140,
    num_tokens_in_b: float = 300,
    model_name: str = "gpt3",
) -> float:
    """Return the billions of parameters that finish in time, or `model_size_in_b` if given."""
    family = family_named(model_name)
    if model_size_in_b is not None:
        _require_positive(model_size_in_b=model_size_in_b)
        return model_size_in_b
    _require_positive(
        gpu_count=gpu_count,
        max_training_days=max_training_days,
        tflops_per_gpu=tflops_per_gpu,
        num_tokens_in_b=num_tokens_in_b,
    )
    days_each = days_per_billion_parameters(gpu_count, tflops_per_gpu, num_tokens_in_b)
    return round(max_training_days / days_each * family.budget_size_factor, 2)
