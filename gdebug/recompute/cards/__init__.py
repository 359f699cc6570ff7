"""What fits a card: the whole iteration around a step, and the largest size."""
