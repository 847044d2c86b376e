"""The daemon's two sockets and their clients. Imports nothing, because `run` must start fast."""
