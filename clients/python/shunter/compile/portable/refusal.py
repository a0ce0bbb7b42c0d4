"""How any stage says that it cannot compile an operation."""

from ..errors import CompileError


class RefusalError(CompileError):
    """The message is the reason alone. entry_point adds the operation, target and advice."""

    def __init__(self, place: str, reason: str) -> None:
        super().__init__(reason)
        # Which operation, or empty if that is not known.
        self.place = place


class FinalRefusalError(RefusalError):
    """No other flags would help."""


class DependsOnDataError(FinalRefusalError):
    def __init__(self, place: str) -> None:
        super().__init__(place, "a size, a position or a branch depends on a tensor's values")
