"""The CreateTrainingJob request. Its limits are those of botocore's model of the API."""

import json
import re
from collections.abc import Mapping
from typing import Any

from configurator.errors import shown
from configurator.files.tables import json_text
from configurator.launchers.launcher import job_name
from configurator.launchers.sagemaker import paths
from configurator.launchers.sagemaker.bundle import ENTRY_POINT
from configurator.launchers.sagemaker.instances import instance_type
from configurator.recipes.schema import Recipe

DAY_SECONDS = 24 * 3600  # the API's default limit
MAX_DAYS = 28
# The limit's clock starts before the job's downloads, and the upload of a checkpoint takes time.
MAX_MARGIN_SECONDS = 1800
# Instances with disks of their own get all of those instead; the smallest, on g5, has 250 GB.
VOLUME_GB = 200
_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")
_ROLE = re.compile(r"arn:aws[a-z-]{0,20}:iam::[0-9]{12}:role/[a-zA-Z0-9_+=,.@/-]{1,1000}")
# As the toolkit sets them up for torchrun: SM_EFA_*_INSTANCES in sagemaker_training.
_WITH_RDMA = ("ml.p4d.24xlarge", "ml.p4de.24xlarge", "ml.p5.48xlarge", "ml.p5e.48xlarge")
_WITH_EFA = (*_WITH_RDMA, "ml.g5.48xlarge")


def request_refusals(recipe: Recipe) -> list[str]:
    launch, refusals = recipe.launch, []
    if not _NAME.fullmatch(name := job_name(recipe)):
        refusals.append(
            f"job_name={shown(name)} has {len(name)} characters, and SageMaker takes up to 63 "
            "letters, digits and inner hyphens. Choose such a name"
        )
    if launch.role and not _ROLE.fullmatch(launch.role):
        refusals.append(
            f"role={shown(launch.role)} must be the ARN of a role, as in "
            "arn:aws:iam::123456789012:role/Training"
        )
    if launch.image and not re.fullmatch(r"[!-~]{1,255}", launch.image):
        refusals.append(
            f"image={shown(launch.image)} must be an image's URI, of up to 255 characters "
            "and no space"
        )
    if (launch.time_limit_seconds or 0) > MAX_DAYS * DAY_SECONDS:
        refusals.append(
            f"time_limit={launch.time_limit} is above SageMaker's {MAX_DAYS} days. Lower it; "
            "a second job goes on from the checkpoints"
        )
    return refusals


def _efa_environment(recipe: Recipe) -> dict[str, str]:
    instance = instance_type(recipe.cluster)
    if recipe.cluster.nodes == 1 or instance not in _WITH_EFA:
        return {}
    rdma = {"FI_EFA_USE_DEVICE_RDMA": "1", "RDMAV_FORK_SAFE": "1"}
    return {"FI_PROVIDER": "efa", **(rdma if instance in _WITH_RDMA else {})}


def _channel(name: str, uri: str) -> dict[str, Any]:
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop empty values, since the API refuses some empty lists."""
    return {key: value for key, value in values.items() if value}


def request_text(recipe: Recipe, channels: Mapping[str, str], metrics: Mapping[str, str]) -> str:
    cluster, limit = recipe.cluster, recipe.launch.time_limit_seconds or DAY_SECONDS
    hyperparameters = {
        "sagemaker_program": ENTRY_POINT,
        "sagemaker_submit_directory": paths.bundle_uri(recipe),
        "backend": "gloo" if cluster.gpu.is_cpu else "nccl",
        "nodes": cluster.nodes,
        "ranks_per_node": cluster.ranks_per_node,
        "stop_after_seconds": limit - min(limit // 5, MAX_MARGIN_SECONDS),
    }
    algorithm = {
        "TrainingImage": recipe.launch.image,
        "TrainingInputMode": "File",
        "MetricDefinitions": [{"Name": name, "Regex": x} for name, x in metrics.items()],
    }
    request = {
        "TrainingJobName": job_name(recipe),
        "RoleArn": recipe.launch.role,
        "AlgorithmSpecification": _present(algorithm),
        "HyperParameters": {  # the toolkit reads each as JSON
            key: json.dumps(value, ensure_ascii=False) for key, value in hyperparameters.items()
        },
        "Environment": _efa_environment(recipe),
        "ResourceConfig": {
            "InstanceType": instance_type(cluster),
            "InstanceCount": cluster.nodes,
            "VolumeSizeInGB": VOLUME_GB,
        },
        "InputDataConfig": [_channel(name, uri) for name, uri in channels.items()],
        "CheckpointConfig": {
            "S3Uri": paths.checkpoints_uri(recipe),
            "LocalPath": "/opt/ml/checkpoints",
        },
        # SageMaker adds the job's name. Weights do not compress, and gzip would take hours.
        "OutputDataConfig": {"S3OutputPath": paths.bucket_uri(recipe), "CompressionType": "NONE"},
        "StoppingCondition": {"MaxRuntimeInSeconds": limit},
    }
    return json_text(_present(request))
