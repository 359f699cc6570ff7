"""From the graphs and wrappers of one call to a `Graph` whose nodes can run one at a time."""
