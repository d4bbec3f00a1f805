"""The errors that a user's input can cause."""

import contextlib
from collections.abc import Iterator


class DarkpyError(Exception):
    """Base class of every error that a user's input causes."""


class CfgError(DarkpyError):
    """A .cfg file that does not describe a network darkpy can run."""


class WeightsError(DarkpyError):
    """A .weights file or checkpoint that does not fit its network."""


class DataError(DarkpyError):
    """A fault in a .data file, a list, a names file or labels."""


class ImageError(DarkpyError):
    """An image that cannot be read or used."""


class LimitError(DarkpyError):
    """Input past one of the limits in `darkpy.limits`."""


class TrainingError(DarkpyError):
    """A run that cannot start or go on."""


class DownloadError(DarkpyError):
    """A published model that could not be fetched whole."""


@contextlib.contextmanager
def needing(feature: str, remedy: str) -> Iterator[None]:
    """Around the import of an optional package."""
    try:
        yield
    except ImportError as problem:
        raise DarkpyError(f"{feature} needs the {problem.name} package: {remedy}") from None


def extra(name: str) -> str:
    return f'in darkpy\'s folder, run pip install ".[{name}]"'
