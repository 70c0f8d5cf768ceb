"""The benchmark, run as `python -m validation.bench`. Its modules are not a public interface."""
