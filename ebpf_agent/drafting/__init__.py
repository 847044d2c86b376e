"""Policies from recorded runs and from other formats, and what a policy would change."""
