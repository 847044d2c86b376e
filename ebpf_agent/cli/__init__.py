"""The `ebpf-agent` command."""
