"""Our own decider: a gRPC server that answers from a Cedar policy."""
