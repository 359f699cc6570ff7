"""The stepping worker: the tensors of stepped runs, and the one-node sessions."""
