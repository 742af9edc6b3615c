"""The errors that users are meant to see."""


class InputError(ValueError):
    """Bad input. The message names the file, the key and the cure."""


class FolderBusy(InputError):
    """Another process is writing the folder."""


class Diverged(InputError):
    """The model overflowed. The run's logs up to that round are stored."""
