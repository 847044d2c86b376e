"""The daemon's flags that concern the log."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    max_size: int = 1 << 30  # bytes; 0 for no limit
    max_age: float = 90 * 86400  # seconds; likewise
    export_stdout: bool = False
    otlp_endpoint: str | None = None
    otlp_headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    metrics_address: tuple[str, int] | None = None
