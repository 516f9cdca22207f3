"""A SageMaker training job: its CreateTrainingJob request and its source bundle."""

from collections.abc import Sequence

from configurator.engines import command_of
from configurator.errors import shown
from configurator.files.manifest import Content
from configurator.launchers import containers, racks
from configurator.launchers.launcher import Launcher, missing_settings
from configurator.launchers.sagemaker import bundle, instances, paths, request
from configurator.launchers.shell import quoted
from configurator.recipes.schema import Recipe

REQUEST_NAME = "request.json"
_NEEDED = {"role": "the ARN of its IAM role", "image": "an image in ECR", "bucket": "an S3 bucket"}
_INSTANCE = "cluster=<an instance such as p5, or cluster.instance_type= for one with these GPUs>"


def _refusals(recipe: Recipe) -> list[str]:
    missing = missing_settings(recipe, _NEEDED)
    if instances.instance_type(recipe.cluster) is None:
        missing = [
            f"{missing[0]}, {_INSTANCE}" if missing else f"launcher=sagemaker needs {_INSTANCE}"
        ]
    return [
        *missing,
        *request.request_refusals(recipe),
        *instances.instance_refusals(recipe.cluster),
        *paths.path_refusals(recipe),
        *bundle.script_refusals(recipe),
    ]


def _warnings(recipe: Recipe) -> list[str]:
    launch, warnings = recipe.launch, instances.instance_warnings(recipe.cluster)
    if ".dkr.ecr" not in (launch.image or ""):
        warnings.append(f"image={shown(launch.image)} is not in ECR, where SageMaker looks for it.")
    if recipe.training.data_cache:
        warnings.append("data_cache is not used: each SageMaker instance indexes on its own disk.")
    if launch.engine in ("megatron-lm", "bridge") and not (
        launch.megatron_path or launch.entrypoint
    ):
        warnings.append(
            "The image must set the variable that names its checkout. Or set megatron_path= to "
            "a folder in the image or in S3."
        )
    warnings += containers.image_warnings(
        recipe,
        is_outside=lambda path: not path.startswith("/"),
        for_launcher=["sagemaker-training"],
        is_installed_at_start=bool(bundle.requirements(recipe)),
    )
    lead = "Not copied to the instances, so the image must provide it"
    warnings += containers.unmounted_warnings(lead, containers.passed_paths(recipe))
    return warnings + racks.placement_warnings(recipe, "The request does not ask for that.")


def _files(recipe: Recipe, comments: Sequence[str]) -> dict[str, Content]:
    inside, channels = paths.in_container(recipe)
    inside, script = bundle.with_bundled_script(inside)
    command = command_of(inside)
    return {
        REQUEST_NAME: request.request_text(recipe, channels, command.log_metrics),
        paths.BUNDLE_NAME: bundle.bundle(inside, command, script, comments),
    }


def _hint(recipe: Recipe, folder_text: str) -> str:
    source = quoted(f"{folder_text}/{paths.BUNDLE_NAME}")
    request_file = quoted(f"file://{folder_text}/{REQUEST_NAME}")
    return (
        f"Next: aws s3 cp {source} {quoted(paths.bundle_uri(recipe))} && "
        f"aws sagemaker create-training-job --cli-input-json {request_file}"
    )


LAUNCHER = Launcher(
    refusals=_refusals,
    files=_files,
    hint=_hint,
    settings=("job_name", "time_limit", *_NEEDED),
    warnings=_warnings,
)
