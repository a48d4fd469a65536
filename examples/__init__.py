"""Programs to run from a clone, as `python -m examples.NAME`."""
