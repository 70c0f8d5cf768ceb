"""Worked examples for `python -m validation.e2e --impl`."""
