"""`./dev demo`: the main job, end to end, in a guest."""
