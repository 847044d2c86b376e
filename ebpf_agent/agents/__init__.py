"""Who the agents are: their instances, lineage and processes."""
