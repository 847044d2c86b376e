"""Code generated from `proto/` when the package is built."""
