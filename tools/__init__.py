"""The parts of `./dev`. They run before the venv exists, so use only the standard library."""
