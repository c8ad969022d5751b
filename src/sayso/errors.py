"""The errors that sayso reports as one message."""


class SaysoError(Exception):
    """A failure whose message names its cause. The command prints it and exits with status 1."""


class UsageError(SaysoError, ValueError):
    """A mistake in the user's input. The command prints it and exits with status 2."""
