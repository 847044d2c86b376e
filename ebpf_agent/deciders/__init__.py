"""Asks other systems whether an operation is acceptable."""
