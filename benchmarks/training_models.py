"""Training steps of real architectures, and torch's own measure of a step."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.nn import functional


@dataclass
class Task:
    model: Any
    inputs: dict[str, torch.Tensor]
    loss: Callable[[Any], Any] | None = None

    def to(self, device: str) -> "Task":
        inputs = {name: tensor.to(device) for name, tensor in self.inputs.items()}
        return Task(self.model.to(device), inputs, self.loss)

    @property
    def device(self) -> str:
        return next(iter(self.inputs.values())).device.type

    def step(self, module: Any = None, seed: int = 1) -> torch.Tensor:
        """One forward and backward pass. The outputs are dropped before the backward pass."""
        torch.manual_seed(seed)
        module = self.model if module is None else module
        loss = (self.loss or (lambda output: output.loss))(module(**self.inputs))
        loss.backward()
        return torch.as_tensor(loss.detach())


def bert(layers: int = 4, width: int = 256, batch: int = 8, length: int = 128, **more: Any) -> Task:
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=max(width // 64, 2),
        intermediate_size=4 * width,
        **{"vocab_size": 1000} | more,
    )
    inputs = {
        "input_ids": torch.randint(0, 1000, (batch, length)),
        "attention_mask": (torch.arange(length) < length - torch.arange(batch)[:, None]).long(),
        "labels": torch.randint(0, 2, (batch,)),
    }
    return Task(transformers.BertForSequenceClassification(config), inputs)


def gpt2(layers: int = 4, width: int = 256, batch: int = 8, length: int = 128, **more: Any) -> Task:
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=layers,
        n_embd=width,
        n_head=max(width // 64, 2),
        n_positions=2 * length,
        vocab_size=1000,
        bos_token_id=0,
        eos_token_id=0,
        **more,
    )
    tokens = torch.randint(0, 1000, (batch, length))
    return Task(transformers.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens})


def llama(
    layers: int = 4, width: int = 256, batch: int = 8, length: int = 128, **more: Any
) -> Task:
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=4,
        num_key_value_heads=2,
        **{"vocab_size": 1000, "use_cache": False} | more,
    )
    tokens = torch.randint(0, config.vocab_size, (batch, length))
    return Task(transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens})


def resnet(blocks: int = 3, width: int = 64, batch: int = 16, side: int = 96) -> Task:
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=width // 2,
        hidden_sizes=[width, 2 * width, 4 * width],
        depths=[blocks] * 3,
        num_labels=10,
    )
    model = transformers.ResNetForImageClassification(config)
    pixels, labels = torch.randn(batch, 3, side, side), torch.randint(0, 10, (batch,))
    return Task(
        model,
        {"pixel_values": pixels},
        lambda out: functional.cross_entropy(out.logits, labels.to(out.logits.device)),
    )


def measured_curve(work: Callable[[], object], device: str = "cpu") -> list[int]:
    """What the allocator holds, by the running sum of the profiler's memory events."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        work()
    recorded: Any = profiler.profiler
    events = (
        event
        for event in recorded.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == device
    )
    return list(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def measured_peak(work: Callable[[], object], device: str = "cpu") -> int:
    return max(measured_curve(work, device))


def measured_total(task: Task, make_optimizer: Callable[..., Any], accumulate: int = 1) -> int:
    """The most that two iterations of a real loop hold, with the weights and the inputs."""

    def loop() -> None:
        optimizer = make_optimizer([p for p in task.model.parameters() if p.requires_grad])
        for _ in range(2):
            for _ in range(accumulate):
                task.step()
            optimizer.step()
            optimizer.zero_grad()

    held = (*task.model.parameters(), *task.model.buffers(), *task.inputs.values())
    return sum(tensor.nbytes for tensor in held) + measured_peak(loop, task.device)


class _Blocks(torch.nn.Module):
    def __init__(self, count: int, is_wide: bool) -> None:
        super().__init__()
        nn, self.is_wide = torch.nn, is_wide
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
            for _ in range(count)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_wide:
            return torch.stack([block(x).sin() for block in self.blocks]).square().mean()
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


def blocks(nodes: int, is_wide: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    """A module of about so many ops, in a row or side by side, and its input."""
    torch.manual_seed(0)
    return _Blocks(nodes // 5, is_wide), torch.randn(256, 16)
