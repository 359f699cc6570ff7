"""A small language model that returns its loss, for training steps."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gdebug.examples.transformer import Attention, FeedForward


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(width, heads), FeedForward(width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.norm1(x)))
        return torch.add(x, self.dropout(self.feed_forward(self.norm2(x))))


class LanguageModel(nn.Module):
    def __init__(self, layers: int, dropout: float, width: int = 64, words: int = 100) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.layer = nn.ModuleList(Block(width, 4, dropout) for _ in range(layers))
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layer:
            x = layer(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


class Scaled(nn.Module):
    """Divides by the length of a few features. That has no gradient where they are all zero."""

    def __init__(self, features: int = 4) -> None:
        super().__init__()
        self.features, self.dropout = features, nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        length = self.dropout(x[..., : self.features]).square().sum(-1, keepdim=True).sqrt()
        return torch.div(x, 1 + length)


def small_language_model(
    layers: int = 4, dropout: float = 0.1
) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """A model with seeded weights, and a batch of 16 × 64 tokens with labels for it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, tokens = LanguageModel(layers, dropout), torch.randint(0, 100, (16, 64))
        return model, (tokens, (tokens + 1) % 100)
