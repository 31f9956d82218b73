"""The `bioattn` logger and progress bars."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

_is_quiet = ContextVar("is_quiet", default=False)


class _ConsoleHandler(logging.Handler):
    """Write warnings to stderr and, unless output is suppressed, other records to stdout."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if is_warning or not _is_quiet.get():
            stream = sys.stderr if is_warning else sys.stdout
            tqdm.write(self.format(record), stream)  # redraws any progress bar below the message
            stream.flush()


logger = logging.getLogger("bioattn")
logger.handlers = [_ConsoleHandler()]
logger.setLevel(logging.INFO)
logger.propagate = False  # a root handler would print each record a second time


@contextmanager
def suppress_output(enabled: bool = True) -> Iterator[None]:
    """Hide progress bars and INFO records within the block. `enabled=False` changes nothing."""
    with _is_quiet.set(enabled or _is_quiet.get()):
        yield


def make_progress_bar(label: str, total: float, unit: str, initial: float = 0) -> tqdm:
    """Create a bar that counts from `initial` to `total` of `unit`, and appears after one second."""
    # Notebooks also get text, because a widget would leave an error in the saved notebook.
    is_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        disable=_is_quiet.get(),
        leave=False,
        delay=1,
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() or is_notebook else 10,  # seconds; rarely in a log file
        file=sys.stdout if is_notebook else sys.stderr,
    )
