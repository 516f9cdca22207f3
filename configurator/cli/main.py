"""The entry point: picks the verb, and turns errors into messages and exit codes."""

import contextlib
import errno
import gc
import importlib
import sys
from collections.abc import Sequence

from hydra.types import RunMode
from omegaconf import OmegaConf

from configurator.cli import completion
from configurator.cli.arguments import Arguments, Setting, parse_arguments
from configurator.cli.compose import Loader, compose, run_with_callbacks
from configurator.cli.help import help_text
from configurator.cli.job_settings import job_of
from configurator.cli.overrides import COMPARED, override_of
from configurator.cli.streams import complain, drop_unwritable_output, prepare_streams
from configurator.cli.verbs import plan
from configurator.errors import ConfiguratorError, InputError

# Module and function. A verb's module is imported only when it is used, for a quick start.
_VERBS = {
    "check": ("check", "run"),
    "update": ("update", "run"),
    "diff": ("diff", "run"),
    "export": ("export", "run"),
    "predict": ("runs", "predict"),
    "calibrate": ("runs", "calibrate"),
    "train": ("train", "run"),
    "convert": ("convert", "run"),
    "tune": ("tune", "run"),
}


def main(argv: Sequence[str] | None = None) -> int:
    prepare_streams()
    if argv is None:  # the process is ours, and what it has imported need never be collected
        gc.freeze()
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
        print(help_text(arguments.verb))
        return 0
    if "--version" in flags:
        from importlib.metadata import version  # slow to import

        print(version("llm-configurator"))
        return 0
    modes = [x for x in ("--multirun", "--run", "--cfg", "--info") if x in flags]
    if len(modes) + bool(arguments.verb) > 1:
        raise InputError("Use only one of -m, --run, --cfg, --info and a command such as check.")
    if (flag := next((x for x in ("--resolve", "--package") if x in flags), None)) and (
        "--cfg" not in flags
    ):
        raise InputError(f"{flag} goes with --cfg job.")
    if arguments.verb:
        module, function = _VERBS[arguments.verb]
        verbs = importlib.import_module(f"configurator.cli.verbs.{module}")
        return int(getattr(verbs, function)(arguments))
    if "--cfg" in flags or "--info" in flags:
        from configurator.cli import show_config

        return show_config.run(arguments)
    if "--multirun" in flags or (not modes and _files_ask_for_sweep(arguments)):
        from configurator.cli import sweep

        return sweep.run(arguments)
    return _plan_or_compare(arguments)


def _files_ask_for_sweep(arguments: Arguments) -> bool:
    """Return whether `hydra.mode` is MULTIRUN. Only a team's file or key can say so."""
    chosen = [x for x in arguments.settings if x.is_foreign]
    if not (chosen or arguments.places.primary):
        return False
    with contextlib.suppress(InputError):  # planning says what is wrong
        overrides = [override_of(setting, sweep=True) for setting in chosen]
        config = Loader(arguments.places, chosen).composed(overrides, RunMode.MULTIRUN)
        return bool(config.hydra.mode == RunMode.MULTIRUN)
    return False


def _plan_or_compare(arguments: Arguments) -> int:
    settings, places = arguments.settings, arguments.places
    if not any(x.path in COMPARED and x.is_list for x in settings):
        config = compose(settings, places)
        if OmegaConf.is_interpolation(config, "gpus") or not OmegaConf.is_list(config.get("gpus")):
            return run_with_callbacks(config, lambda: plan.run(job_of(config, settings, places)))
        settings.append(Setting("gpus", "cluster.gpus", str(config.gpus).replace(" ", "")))
    from configurator.cli.verbs import scaling

    return scaling.run(arguments)
