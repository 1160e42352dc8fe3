"""The one exception that means "fix your input", as opposed to a fault in simlens."""


class InputError(ValueError):
    """Bad input. The message names the cause, and the command line prints it without a traceback."""
