"""The errors that a user's input can cause."""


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
