"""What can go wrong: for the user, and on the way to a kernel."""


class ComputeError(RuntimeError):
    """A plan was refused, or a task failed. The message names the operation."""


class Untraceable(BaseException):
    """A chunk function needs real arrays. No Exception, lest the function catch it and go on."""


class UnsuitedError(Exception):
    """A device cannot run a kernel, though another may."""
