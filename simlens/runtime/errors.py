"""The exceptions that a user can put right, as opposed to faults in simlens."""


class InputError(ValueError):
    """Bad input. The message names the cause, and the command line prints it without a traceback."""


class StorageError(OSError):
    """A file could not be written, as on a full disk. The message names the file and the cause."""
