"""Why a forced back end did not run."""


class UnsupportedCallError(ValueError):
    """The call is valid, but the forced back end does not serve its shapes, dtypes or layout."""


class BackendUnavailableError(RuntimeError):
    """The forced back end cannot run here: it is for another device, or its compiler is missing or failed."""


class MissingCompilerError(BackendUnavailableError):
    """The back end suits the device but cannot be built, so falling back deserves a warning."""
