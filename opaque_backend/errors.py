"""The errors that this package raises. Each also derives from the matching builtin."""


class OpaqueBackendError(Exception):
    """Base of every error raised here. An island's own exception is passed on unchanged."""


class OptionError(OpaqueBackendError, ValueError):
    """An option is unknown or has a bad value."""


class UnavailableError(OpaqueBackendError, RuntimeError):
    """A lowerer or a device cannot be used in this process."""


class CompileError(OpaqueBackendError, RuntimeError):
    """A graph cannot be compiled as asked."""


class IslandError(OpaqueBackendError, RuntimeError):
    """An island is unbound, or returned something other than it declared."""


class BadDataError(OpaqueBackendError, IndexError, RuntimeError):
    """Lowered code met data that eager refuses. Eager raises either builtin, by op."""


class FakeInferenceError(OpaqueBackendError, ValueError):
    """No shape rule explains an op's results."""


class ExportError(OpaqueBackendError, RuntimeError):
    """A model cannot be exported, or a Program cannot be put in the form that was asked for."""


class InputError(OpaqueBackendError, ValueError):
    """A Program was called with inputs that it was not exported for."""


class FileError(OpaqueBackendError, ValueError):
    """A file is no saved Program, or not one that is safe to load."""


def at(source: str) -> str:
    """The phrase that places an error in the user's code, where the line is known."""
    return f" (at {source})" if source else ""
