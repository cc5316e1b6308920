"""The library's own exceptions. Invalid operands raise TypeError, ValueError or IndexError."""


class BackendError(RuntimeError):
    """A backend is unknown or cannot load."""


class GraphError(RuntimeError):
    """A graph cannot compute the requested gradient."""
