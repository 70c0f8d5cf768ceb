"""Checks and measures the kernels: `python -m validation.e2e` and `python -m validation.bench`."""
