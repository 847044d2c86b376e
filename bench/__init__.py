"""`./dev bench`: what the daemon costs. docs/performance.md gives the method."""
