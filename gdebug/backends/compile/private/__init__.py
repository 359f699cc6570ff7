"""The one place that touches the private names of Dynamo, AOTAutograd and Inductor.

Only `state` is used in the kernel, and it only reads there. The hooks are set in the worker alone.
"""
