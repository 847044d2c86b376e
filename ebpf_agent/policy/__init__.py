"""Policy, from a YAML file to the tables that the kernel walks."""
