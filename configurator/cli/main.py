"""The entry point: picks the verb, and turns errors into messages and exit codes."""

import dataclasses
import errno
import importlib
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from configurator.cli import completion
from configurator.cli.arguments import Arguments, parse_arguments
from configurator.cli.expanding import COMPARED, expand
from configurator.cli.job_settings import JobSettings, read_job
from configurator.cli.streams import complain, drop_unwritable_output, prepare_streams
from configurator.cli.verbs import plan
from configurator.errors import ConfiguratorError, InputError
from configurator.files.recipe_file import yaml_text
from configurator.layouts.columns import AXES
from configurator.planning.planner import within_budget
from configurator.planning.request import resolve
from configurator.recipes.catalog import FAMILIES, PRESET_FAMILIES
from configurator.recipes.hardware import shipped_names

# Module and function. A verb's module is imported only when it is used, for a quick start.
_VERBS = {
    "check": ("check", "run"),
    "export": ("export", "run"),
    "predict": ("runs", "predict"),
    "calibrate": ("runs", "calibrate"),
    "train": ("train", "run"),
    "tune": ("tune", "run"),
}


def main(argv: Sequence[str] | None = None) -> int:
    prepare_streams()
    try:
        words = sys.argv[1:] if argv is None else argv
        completes = words and words[0] in completion.COMPLETION_FLAGS
        code = completion.run(words[1:]) if completes else _run(parse_arguments(words))
        sys.stdout.flush()
    except ConfiguratorError as error:
        complain(str(error))
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as from `| head`
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        complain(f"{error.filename or 'The output'}: {error.strerror}. Make room.")
        return InputError.exit_code
    finally:
        drop_unwritable_output()
    return code


def _run(arguments: Arguments) -> int:
    flags = arguments.flags
    if "--help" in flags:
        print(_help_text())
        return 0
    if "--version" in flags:
        from importlib.metadata import version  # slow to import

        print(version("llm-configurator"))
        return 0
    is_sweep = "--multirun" in flags
    if (arguments.verb and (is_sweep or "--cfg" in flags)) or (is_sweep and "--cfg" in flags):
        raise InputError("-m and --cfg go neither together nor with a verb.")
    compares = any(x.path in COMPARED and x.is_list for x in arguments.settings)
    if compares and not (arguments.verb or flags & {"--multirun", "--cfg"}):
        from configurator.cli.verbs import scaling

        return scaling.run(arguments)
    jobs = expand(arguments.settings, sweep=is_sweep)
    if arguments.verb:
        module, function = _VERBS[arguments.verb]
        return int(
            getattr(importlib.import_module(f"configurator.cli.verbs.{module}"), function)(
                arguments
            )
        )
    if is_sweep:
        from configurator.cli import sweep

        return sweep.run(jobs, arguments)
    job = read_job(jobs[0], arguments.config_dirs)
    if "--cfg" in flags:
        sys.stdout.write(_config_text(job))
        return 0
    return plan.run(job)


def _config_text(job: JobSettings) -> str:
    """List every key with the value that planning would use."""
    request, output = within_budget(job.request), job.output
    sections = dataclasses.asdict(resolve(request)[0])
    del sections["layout"], sections["kernels"]  # no key sets these sections
    options = {"size": request.size_billions, "days": request.days, "tflops": request.tflops}
    axes = {axis: list(request.pins.get(axis, ())) or "auto" for axis in AXES}
    files = {"top": request.top, "out": output.folder and str(output.folder)}
    files |= {"overwrite": output.overwrite, "format": output.format}
    return yaml_text({**sections, **options, **axes, **files})


def _help_text() -> str:
    def listed(title: str, names: Sequence[str]) -> str:
        return textwrap.fill(f"{title}: {', '.join(names)}", 96, subsequent_indent="  ")

    lists = [
        listed("Families", list(FAMILIES)),
        listed("Presets", list(PRESET_FAMILIES)),
        listed("GPUs", shipped_names("gpu")),
        listed("Clusters", shipped_names("cluster")),
    ]
    return "\n".join([Path(__file__).with_name("help.txt").read_text(encoding="utf-8"), *lists])
