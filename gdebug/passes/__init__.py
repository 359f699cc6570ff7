"""The switchable pass list, the cache of optimized graphs, and what each pass did."""
