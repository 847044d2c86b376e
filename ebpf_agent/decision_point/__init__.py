"""Our own decider: a server that answers from a Cedar policy, over gRPC and HTTP."""
