"""Handling standard streams that are closed, or whose reader has gone."""

import contextlib
import errno
import io
import os
import sys


def prepare_streams() -> None:
    """Put the null device in place of a closed standard stream, for us and for our children.

    The next file to be opened would otherwise get its number, and all that is printed.
    """
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            if number:
                os.write(number, b"")  # a wrapper's shell may have left its script open there
            else:
                os.fstat(number)
        except OSError as error:
            if error.errno == errno.EBADF:
                _to_null_device(number)
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(number, "w" if number else "r", closefd=False))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a name that the terminal cannot show is no error
            stream.reconfigure(errors="backslashreplace")


def _to_null_device(number: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null != number:
        os.dup2(null, number)
        os.close(null)
    os.set_inheritable(number, True)


def complain(message: str) -> None:
    with contextlib.suppress(OSError):  # the exit code still tells
        print(message, file=sys.stderr)


def drop_unwritable_output() -> None:
    """Discard output that cannot be written, or Python would retry at exit and change the code."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            _to_null_device(stream.fileno())
