"""The stages that turn the exported model into the optimized one."""
