"""What cannot be had by recording a step on this machine: an optimizer, a card, and ranks."""
