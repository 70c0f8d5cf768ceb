"""Inference kernels for linear attention. Serve with `pla.kernels`; `pla.reference` defines the results."""

__version__ = "0.1.0"
