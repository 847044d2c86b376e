"""Loading, pinning, maps and the ring: the only code that knows libbpf."""
