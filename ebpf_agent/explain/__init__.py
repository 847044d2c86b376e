"""Turns events into what a person reads: explanations, exceptions and the report. No I/O."""
