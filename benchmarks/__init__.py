"""Timings and their peers. Run a module from the repository's root, with ``python -m``."""
