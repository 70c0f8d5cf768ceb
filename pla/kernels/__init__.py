"""The operators for serving. Each call runs on the best back end that supports it."""

from pla._options import Checkpoints, Gate
from pla.kernels.dispatch import use_backend
from pla.kernels.errors import BackendUnavailableError, UnsupportedCallError
from pla.kernels.operators import gdn_prefill

__all__ = ["BackendUnavailableError", "Checkpoints", "Gate", "UnsupportedCallError", "gdn_prefill", "use_backend"]
