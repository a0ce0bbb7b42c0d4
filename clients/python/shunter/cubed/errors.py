"""What can go wrong: for the user, and on the way to a kernel."""


class ComputeError(RuntimeError):
    """A plan was refused, or a task failed. The message names the operation."""


class Untraceable(BaseException):
    """A chunk function needs real arrays. No Exception, lest the function catch it and go on."""


class UnsuitedError(Exception):
    """A device cannot run a kernel, though another may."""


def reason_for(error: BaseException) -> str:
    """Why a task whose tracing raised this runs in Python."""
    if isinstance(error, Untraceable):
        return str(error)
    return f"tracing raised {type(error).__name__}: {str(error)[:200]}"
