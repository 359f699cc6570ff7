"""An installed plan in transformers' Trainer, under DDP and under torch.compile."""

import copy
import warnings

import pytest
import torch
from torch import distributed, multiprocessing, nn

import gdebug
from benchmarks.training_models import Task, llama, measured_peak, resnet
from gdebug.backends.aten.training.runtime.installed import InstalledPlan
from gdebug.examples.training import small_language_model
from tests.training.oracles import assert_equal_training, lowest

pytestmark = pytest.mark.slow


def with_lora(task):
    import peft

    settings = peft.LoraConfig(
        r=4, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(task.model, settings)


def padded(rows):
    tokens = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


@pytest.mark.filterwarnings("ignore:The recompute plan")
@pytest.mark.parametrize("way", ["install", "apply"])
def test_the_trainer_with_lora_bf16_and_accumulation(debug, tmp_path, way):
    import peft
    import transformers

    model = with_lora(llama(2, 64))
    rows = [{"input_ids": torch.randint(1, 1000, (20 + at,)), "unused": "text"} for at in range(32)]
    plain, peaks = copy.deepcopy(model), []
    recompute = lowest(debug(model, padded(rows[-4:]), train=True, precision="bf16"))
    planned = recompute.apply() if way == "apply" else recompute.install() and model
    for name, module in (("planned", planned), ("plain", plain)):
        arguments = transformers.TrainingArguments(
            tmp_path / name,
            max_steps=20,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            learning_rate=0.01,
            bf16=True,
            use_cpu=True,
        )
        trainer = transformers.Trainer(module, arguments, padded, rows)
        assert trainer.label_names == ["labels"]
        trainer.train()
        peaks.append(measured_peak(lambda m=module: m(**padded(rows[-4:])).loss.backward()))
        module.zero_grad()
    assert_equal_training(model, plain)
    assert peaks[0] < 0.8 * peaks[1]
    reloaded = peft.PeftModel.from_pretrained(
        llama(2, 64).model, tmp_path / "planned/checkpoint-20"
    )
    assert all(p.any() for name, p in reloaded.named_parameters() if "lora_B" in name)
    torch.testing.assert_close(reloaded.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_the_peak_with_lora_is_predicted_within_three_percent(debug):
    task = llama(2, 64, 4, 64, vocab_size=100)
    task = Task(with_lora(task), task.inputs)
    recompute = lowest(debug(task.model, task.inputs, train=True))
    with recompute.install():
        assert measured_peak(task.step) == pytest.approx(recompute.peak_bytes, rel=0.03)


class Reduced(nn.Linear):
    def forward(self, x):
        out = super().forward(x)
        distributed.all_reduce(out.detach())
        return out


def one_rank(rank, meeting):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    model, (tokens, labels) = small_language_model(2)
    plain = copy.deepcopy(model)
    with gdebug.debug(model, (tokens, labels), train=True) as session:
        lowest(session).install()
    warnings.filterwarnings("error", "The recompute plan")
    for module in map(nn.parallel.DistributedDataParallel, (model, plain)):
        optimizer = torch.optim.AdamW(module.parameters(), 0.01)
        torch.manual_seed(rank)
        for step in range(20):
            optimizer.zero_grad()
            with module.no_sync():
                module(tokens[rank::8, : 8 + step], labels[rank::8, : 8 + step]).backward()
            module(tokens[rank + 2 :: 8, :9], labels[rank + 2 :: 8, :9]).backward()
            optimizer.step()
    assert_equal_training(model, plain)
    peaks = [measured_peak(lambda m=m: m(tokens, labels).backward()) for m in (model, plain)]
    assert peaks[0] < 0.7 * peaks[1]

    model, x = nn.Sequential(Reduced(8, 8), nn.GELU(), nn.Linear(8, 8)), torch.randn(4, 8)
    plain = copy.deepcopy(model)
    InstalledPlan(model, {"0": "addmm", "1": "gelu"}, [])
    for module in (model, plain):  # a collective writes in place without saying so
        module(x).sum().backward()
    assert_equal_training(model, plain)
    distributed.barrier()  # a gloo thread that frees a tensor while Python ends aborts the process
    distributed.destroy_process_group()


def test_two_processes_under_distributed_data_parallel(tmp_path):
    multiprocessing.spawn(one_rank, (tmp_path / "meeting",), nprocs=2)


def train_compiled(task, module, **options):
    """Returns the peak of a step."""
    torch.compiler.reset()
    compiled = torch.compile(module, **{"backend": "aot_eager"} | options)
    optimizer = torch.optim.SGD(module.parameters(), 0.01)
    for step in range(20):
        task.step(compiled, step)
        optimizer.step()
        optimizer.zero_grad()
    return measured_peak(lambda: task.step(compiled))


def own_model():
    model, (tokens, labels) = small_language_model(2)
    return Task(model, {"tokens": tokens[:4], "labels": labels[:4]}, lambda loss: loss)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (own_model, {"fullgraph": True}),
        (own_model, {"backend": "eager"}),
        (lambda: llama(2, 64, 8, 48, use_cache=True, vocab_size=100), {"fullgraph": True}),
        (lambda: resnet(1, 32, 8, 64), {}),
    ],
)
def test_under_torch_compile(debug, make, options):
    task = make()
    plain = copy.deepcopy(task.model)
    lowest(debug(task.model, task.inputs, train=True, loss=task.loss)).install()
    peaks = [train_compiled(task, module, **options) for module in (task.model, plain)]
    assert_equal_training(task.model, plain)
    assert peaks[0] < 0.85 * peaks[1]


def test_the_code_for_compile_makes_one_graph(debug):
    task = own_model()
    plain, code = copy.deepcopy(task.model), lowest(debug(task.model, task.inputs, train=True)).code
    exec(code(compiled=True), {"model": task.model})
    peak = train_compiled(task, task.model, fullgraph=True)
    assert peak < 0.85 * train_compiled(task, plain, fullgraph=True)
    assert_equal_training(task.model, plain)


@pytest.mark.parametrize("why", ["plain code", "an old PyTorch"])
def test_without_the_part_for_compile_the_plan_runs_eagerly_and_says_so(debug, monkeypatch, why):
    task = own_model()
    plain, code = copy.deepcopy(task.model), lowest(debug(task.model, task.inputs, train=True)).code
    if why == "an old PyTorch":
        monkeypatch.delattr(torch.fx.traceback, "annotate", raising=False)
    exec(code(compiled=why == "an old PyTorch"), {"model": task.model})
    monkeypatch.undo()
    with pytest.raises(Exception, match="runs eagerly"):
        train_compiled(task, task.model, fullgraph=True)
    with pytest.warns(UserWarning, match=r"runs eagerly.*compiled=True"):
        peak = train_compiled(task, task.model)
    assert peak < 0.85 * train_compiled(task, plain, disable=True)
    assert_equal_training(task.model, plain)


def test_a_block_with_a_graph_break_runs_once_and_eagerly(debug):
    task, calls = own_model(), []
    plain = copy.deepcopy(task.model)
    lowest(debug(task.model, task.inputs, train=True)).install()
    for layer in task.model.layer:
        layer.attention.register_forward_hook(torch.compiler.disable(lambda *_: calls.append(1)))
    with pytest.warns(UserWarning, match="graph break"):
        peak = train_compiled(task, task.model)
    assert len(calls) == 2 * 21
    assert peak < 0.85 * train_compiled(task, plain, disable=True)
    assert_equal_training(task.model, plain)


@pytest.mark.slow
def test_a_copy_of_a_model_that_accelerate_prepared_runs_its_own_weights(debug):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    model, batch = small_language_model()
    session = debug(model, batch, train=True, precision="bf16")
    session.recompute.level = 1
    session.recompute.install()
    AcceleratorState._reset_state(True)
    try:
        model = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    finally:
        AcceleratorState._reset_state(True)
    twin = copy.deepcopy(model)
    with warnings.catch_warnings(action="error"):
        twin(*batch).backward()
    assert all(p.grad is None for p in model.parameters())
    assert all(p.grad is not None for p in twin.parameters())
