"""The sensor for kernels on which the CO-RE programs can't load. It judges after the fact."""

NAME = "bcc"
TITLE = "bcc (after the fact)"
LIMITS = (
    "It refuses nothing: deny, ask and quarantine become a kill once the operation is done.",
    "It discovers no agents, and does not guard other processes or mounts.",
    "It sees nothing while the daemon is down. docs/sensors.md has all its limits.",
)
