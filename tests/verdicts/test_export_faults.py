"""Where eager PyTorch and its export part."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gdebug


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.project = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, keep):
        x = self.before(x).tanh()
        mixed = nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=keep)
        mixed = mixed * 2
        return self.project(mixed)


@pytest.mark.slow
def test_blame_lands_on_the_call_at_fault_and_not_on_the_next_module(debug):
    """A row that attends to nothing is zero in eager mode, and an average once exported."""
    torch.manual_seed(0)
    keep = torch.ones(1, 1, 300, 300, dtype=torch.bool)
    s = debug(Attend(), (torch.randn(1, 1, 300, 8), keep))
    assert (s.compare().ok, s.compare().skipped) == (True, [])
    keep[..., 3, :] = False
    s.configure(inputs=(torch.randn(1, 1, 300, 8), keep))
    comparison, blame = s.compare(), s.blame()
    assert (comparison.ok, comparison.export.module, blame.stage) == (False, "", "export")
    assert "scaled_dot_product_attention" in blame.source.code
    assert comparison.headline.startswith("The export differs from eager PyTorch")
    assert comparison.error == blame.error > 1e-3


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.after = nn.Linear(4, 4)

    def forward(self, x):
        if torch.compiler.is_exporting():  # noqa: SIM108  (two lines, to tell them apart)
            x = x.sin()
        else:
            x = x.cos()
        x = x + 1
        return self.after(x)


@pytest.mark.slow
def test_a_line_that_only_the_export_takes_is_blamed(debug):
    blame = debug(Branching(), torch.ones(2, 4), target="torch").blame()
    assert (blame.stage, blame.source.code) == ("export", "x = x.sin()")


def only_eager(x):
    x = x.sin()
    if not torch.compiler.is_exporting():
        x.mul_(2)
    return x.tanh()


def only_eager_at_the_end(x):
    x = x.tanh()
    if not torch.compiler.is_exporting():
        x = x * 2
    return x


def only_exported(x):
    x = x.sin()
    if torch.compiler.is_exporting():
        x = x * 2
    return x.tanh()


def harmless_before_the_fault(x):
    if not torch.compiler.is_exporting():
        assert (x * 3).max().item() < 9
        x = x.clone()
    return x * (2 + torch.compiler.is_exporting())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "line"),
    [
        (only_eager, "x.mul_(2)"),
        (only_eager_at_the_end, "x = x * 2"),
        (only_exported, "x = x * 2"),
        (harmless_before_the_fault, "return x * (2 + torch.compiler.is_exporting())"),
    ],
)
def test_an_op_that_one_side_lacks_is_blamed_and_not_the_next(debug, model, line, tmp_path):
    s = debug(model, torch.ones(4), target="torch")
    assert s.blame().source.code == line
    assert ("it lacks the effect of mul" in str(s.blame())) == ("eager" in model.__name__)
    s.save(tmp_path / "s.gdebug")
    assert gdebug.load(tmp_path / "s.gdebug").blame().source.code == line


class Parting(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.norm = how, nn.LayerNorm(4)
        self.one, self.other, self.last = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        is_exporting = torch.compiler.is_exporting()
        x = x - (0 if is_exporting else x.amax(-1, keepdim=True))
        x = x.softmax(-1)
        if self.how == "norm" and is_exporting:
            x = self.norm(x)
        if self.how == "other":
            x = (self.other if is_exporting else self.one)(x)
        for _ in range(1 + (self.how == "tanh" and not is_exporting)):
            x = x.tanh()
        return self.last(x)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["norm", "other", "tanh"])
def test_other_calls_are_blamed_and_neither_the_next_layer_nor_a_shift_that_is_undone(debug, how):
    torch.manual_seed(0)
    assert how in debug(Parting(how), torch.randn(2, 4), target="torch").blame().source.code


def pooled_twice(x):
    plain = nn.functional.avg_pool2d(x, 2)
    other = nn.functional.avg_pool2d(x, 2, divisor_override=3)
    return plain + other


def written_through_an_alias(x):
    h = x.sin()
    same = nn.functional.dropout(h, training=False)
    same += x
    return h.tanh()


def written_rightly_through_a_view(x):
    h = x.sin()
    h[:, 0].add_(1)
    return nn.functional.avg_pool2d(h, 2, divisor_override=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "line"),
    [
        (pooled_twice, "divisor_override"),
        (written_through_an_alias, "same += x"),
        (written_rightly_through_a_view, "divisor_override"),
    ],
)
def test_a_fault_of_the_exporters_is_blamed_on_its_own_line(debug, model, line):
    assert line in debug(model, torch.linspace(1, 2, 16).view(1, 4, 4)).blame().source.code


class Doubling(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 + torch.compiler.is_exporting())


@pytest.mark.slow
def test_the_module_is_found_where_the_models_calls_can_no_longer_be_watched(debug):
    model = nn.Sequential(nn.Linear(4, 4), Doubling(4, 4), nn.Linear(4, 4))
    s = debug(model, torch.ones(2, 4), target="torch")
    model.register_forward_hook(lambda _module, _inputs, output: output * 3)
    assert (s.compare().export.module, s.compare().export.call) == ("1", None)


def has_any(mask):
    return torch.compiler.is_exporting() or bool(mask.sum() > 0)


def masking(x):
    x = x * (x > 0).long().add(3) if has_any(x > 0) else x
    return x.cos() if torch.compiler.is_exporting() else x.sin()


@pytest.mark.slow
def test_a_test_that_only_eager_mode_makes_is_not_blamed(debug):
    blame = debug(masking, torch.ones(4)).blame()
    assert (blame.stage, blame.node.op) == ("export", "Cos")


class Checkpointed(nn.Module):
    def __init__(self, first, options):
        super().__init__()
        self.first, self.options = first, options
        self.body = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.5), nn.Linear(32, 8))
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(checkpoint(self.body, self.first(x), **self.options)).square().mean()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*checkpoint", "ignore:None of the inputs")
@pytest.mark.parametrize(
    ("first", "options", "is_right"),
    [
        (nn.Identity, {"use_reentrant": False}, True),
        (nn.Identity, {"use_reentrant": False, "preserve_rng_state": False}, False),
        (lambda: nn.Linear(8, 8), {"use_reentrant": True}, True),
        (nn.Identity, {"use_reentrant": True}, False),
    ],
)
def test_the_users_own_checkpoint_calls_stay_in_the_reference(debug, first, options, is_right):
    torch.manual_seed(0)
    model = Checkpointed(first(), options)
    s = debug(model, torch.randn(16, 8), train=True)
    assert (s.compare().ok, s.blame().stage) == (is_right, None if is_right else "export")
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
def test_a_program_outside_its_constraints_is_green_nowhere(debug):
    shapes = ({0: torch.export.Dim("seq", max=16)},)
    program = torch.export.export(nn.Tanh(), (torch.ones(4, 2),), dynamic_shapes=shapes)
    s = debug(program, torch.ones(32, 2))
    assert (s.compare().ok, s.check().ok, s.blame().stage) == (False, False, "export")
    assert all("outside the export's" in found.headline for found in (s.compare(), s.blame()))


class Shifted(nn.Module):
    """Only its export adds `shift`. onnxscript takes `+ 1e-9` for `+ 0`, which costs `harm`."""

    def __init__(self, shift, harm):
        super().__init__()
        self.shift, self.harm = shift, harm

    def forward(self, x):
        tiny = x * 1e-20 + 1e-9
        return x + tiny * (self.harm * 1e9) + (self.shift if torch.compiler.is_exporting() else 0)


@pytest.mark.slow
def test_of_a_wrong_export_and_a_wrong_pass_the_one_that_matters_leads(debug):
    slight = debug(Shifted(1.0, 0.01), torch.ones(8)).blame()
    assert (slight.stage, slight.passes, slight.unoptimized) == ("export", [], True)
    assert "Also, far less" in slight.detail
    both = debug(Shifted(1.0, 1.0), torch.ones(8)).blame()
    assert (both.passes, both.unoptimized) == (["add_0_rule"], True)
    assert "agrees with the unoptimized model, which is wrong itself" in str(both)


def pooled(h):
    return nn.functional.avg_pool2d(h, 3, 1, 1, divisor_override=8)


class Around(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.last = how, nn.Linear(4, 4)

    def forward(self, x):
        if self.how == "cond":
            return self.last(torch.cond(x.abs().sum() > 0, pooled, torch.cos, (x,)) * 3)
        with torch.no_grad():
            h = pooled(x)
        return self.last(h * 3)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "line"), [("cond", "torch.cond("), ("helper", "avg_pool2d(")])
def test_a_fault_has_its_line_where_the_exporter_records_none(debug, how, line):
    assert line in debug(Around(how), torch.randn(2, 4, 4)).blame().source.code
