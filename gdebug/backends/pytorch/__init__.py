"""What every backend needs to call a user's PyTorch model."""
