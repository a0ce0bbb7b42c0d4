"""The compiler's one exception."""


class CompileError(Exception):
    """A model or kernel cannot be compiled. The message names the cause."""


def unsupported(operation: object, why: str = "") -> CompileError:
    """The refusal of one operation, by name."""
    return CompileError(f"unsupported operation {operation}" + (f": {why}" if why else ""))
