"""The audit log: what is recorded, what is kept out of it, and where it is stored."""
