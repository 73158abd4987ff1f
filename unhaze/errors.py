"""Every failure that a user can cause. Each message names its cause and is shown without a traceback."""

EXTRAS = {
    "azure": "adlfs",
    "gcs": "gcsfs",
    "heic": "pillow-heif",
    "hub": "transformers",
    "iqa": "fade-python pyiqa",
}
"""Each extra's packages. Messages name these, since a wheel has no checkout to install an extra from."""


class UnhazeError(Exception):
    """The base of all errors that unhaze raises deliberately."""


class ConfigError(UnhazeError, ValueError):
    """An option, a recipe or a config holds a key or value that cannot be used."""


class ModelError(UnhazeError):
    """A model cannot be found, read or rebuilt."""


class StorageError(UnhazeError):
    """A file, directory or bucket cannot be read or written."""


class ClusterError(UnhazeError):
    """Ray cannot be reached, or cannot give what was asked for."""


class DeviceError(UnhazeError):
    """A GPU has failed, and every later call in this process would fail too."""


class TrainingError(UnhazeError):
    """Training cannot start or continue."""


class MissingExtraError(UnhazeError):
    """A feature needs an optional dependency."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)

    def __str__(self) -> str:
        feature, extra = self.args
        return f"{feature} needs the '{extra}' extra: run pip install {EXTRAS[extra]}"


class ImageError(UnhazeError, ValueError):
    """One image cannot be processed. Other images are not affected."""


class UnsupportedImageError(ImageError):
    """The bytes are not an image, or are a type of image that cannot be written back without loss."""


class ImageTooLargeError(ImageError):
    """The image is past the pixel limit."""


class InputTypeError(UnhazeError, TypeError):
    """The Python interface was given a value of an unsupported type."""


class LossWarning(UserWarning):
    """A result's format cannot hold something that its source held."""


def get_first_line(error: object) -> str:
    """Return the first line of a library's error, without the advice and stack trace that often follow."""
    return str(error).strip().partition("\n")[0]
