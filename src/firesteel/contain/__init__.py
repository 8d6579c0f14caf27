"""Recovery from a compiler's faults, one file a level: frame, graph, call and op."""
