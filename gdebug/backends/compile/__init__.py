"""The compile target: the real Dynamo and Inductor, watched in a worker process."""
