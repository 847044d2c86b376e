"""Traces and governs AI agents from the kernel."""
