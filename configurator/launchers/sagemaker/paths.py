"""A recipe's paths: in S3, and as the container sees them."""

import re
from dataclasses import replace

from configurator.engines.megatron_data import TOKENIZER_SUFFIXES, corpus_prefix
from configurator.errors import shown
from configurator.launchers.containers import is_path
from configurator.launchers.launcher import job_name
from configurator.launchers.sagemaker.entry_point import CHECKPOINTS, DATA_CACHE
from configurator.recipes.schema import Recipe

S3 = "s3://"
BUNDLE_NAME = "sourcedir.tar.gz"
MAX_CHANNELS = 20
MAX_URI_LENGTH = 1024
_URI = re.compile(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.*)?")


def bucket_uri(recipe: Recipe) -> str:
    return S3 + (recipe.launch.bucket or "").removeprefix(S3).rstrip("/")


def job_uri(recipe: Recipe) -> str:
    return f"{bucket_uri(recipe)}/{job_name(recipe)}"


def bundle_uri(recipe: Recipe) -> str:
    return f"{job_uri(recipe)}/source/{BUNDLE_NAME}"


def _as_folder(uri: str) -> str:
    """Return the URI with a final slash. Without it, the prefix run-1 would also fetch run-10."""
    return uri.rstrip("/") + "/"


def checkpoints_uri(recipe: Recipe) -> str:
    return _as_folder(recipe.training.checkpoints.folder or f"{job_uri(recipe)}/checkpoints")


def _uri_refusals(key: str, given: str, uri: str) -> list[str]:
    if not _URI.fullmatch(uri) or not uri.isprintable() or {".", ".."} & set(uri.split("/")):
        return [
            f"{key}={shown(given)} must be a place in S3 for launcher=sagemaker, as in "
            "s3://my-bucket/folder, with a bucket of 3 to 63 small letters, digits, dots or hyphens"
        ]
    if len(uri) >= MAX_URI_LENGTH:
        return [f"{key}={shown(given)} makes an S3 URI of over {MAX_URI_LENGTH - 1:,} characters"]
    return []


def path_refusals(recipe: Recipe) -> list[str]:
    training, launch = recipe.training, recipe.launch
    in_s3 = [("data", source.path) for source in training.data]
    in_s3 += [("init", training.init or ""), ("checkpoints", training.checkpoints.folder or "")]
    tokenizer, checkout = training.tokenizer or "", launch.megatron_path or ""
    if is_path(tokenizer):
        in_s3.append(("tokenizer", tokenizer))
    if not checkout.startswith("/"):  # not in the image
        in_s3.append(("megatron_path", checkout))
    refusals = [x for key, path in in_s3 if path for x in _uri_refusals(key, path, path)]
    if training.branch:
        refusals.append("launcher=sagemaker has no branch=. Use torchrun, slurm or kubeflow")
    if launch.bucket:
        longest = bundle_uri(replace(recipe, launch=replace(launch, job_name="x" * 63)))
        refusals += _uri_refusals("bucket", launch.bucket, longest)
    if not refusals and (count := len(in_container(recipe)[1])) > MAX_CHANNELS:
        refusals.append(
            f"data has {len(training.data)} sources, which makes {count} channels, and SageMaker "
            f"takes {MAX_CHANNELS}. Merge some of them"
        )
    return refusals[:MAX_CHANNELS]


def in_container(recipe: Recipe) -> tuple[Recipe, dict[str, str]]:
    """Return the recipe with paths relative to /opt/ml/code, and each channel's S3 prefix."""
    channels: dict[str, str] = {}

    def fetched(channel: str, uri: str) -> str:
        """Add a channel for an S3 prefix, and return where its files appear in the container."""
        channels[channel] = uri
        return f"../input/data/{channel}/{uri.rpartition('/')[2]}".rstrip("/")

    def folder(channel: str, path: str | None) -> str | None:
        return fetched(channel, _as_folder(path)) if path and path.startswith(S3) else path

    training, data = recipe.training, []
    for number, source in enumerate(training.data, start=1):
        prefix = corpus_prefix(source.path)  # to get both of a pair
        prefix = prefix if "/" in prefix.removeprefix(S3) else _as_folder(prefix)
        data.append(replace(source, path=fetched(f"data{number}", prefix)))
    tokenizer = training.tokenizer
    if tokenizer and tokenizer.startswith(S3) and tokenizer.endswith(TOKENIZER_SUFFIXES):
        tokenizer = fetched("tokenizer", tokenizer)
    training = replace(
        training,
        data=tuple(data),
        tokenizer=folder("tokenizer", tokenizer),
        init=folder("init", training.init),
        data_cache=DATA_CACHE,
        checkpoints=replace(training.checkpoints, folder=CHECKPOINTS),
    )
    launch = replace(recipe.launch, megatron_path=folder("checkout", recipe.launch.megatron_path))
    return replace(recipe, training=training, launch=launch), channels
