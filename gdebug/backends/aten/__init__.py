"""PyTorch: ATen graphs from torch.export or an eager trace, their passes and their execution."""
