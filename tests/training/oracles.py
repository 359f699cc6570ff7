import copy

import numpy as np
import torch


def autograd(model, inputs, loss=lambda output: output, seed=1):
    """The gradients of plain PyTorch, on a copy of the model."""
    model = copy.deepcopy(model)
    model = model if model.training else model.train()
    torch.manual_seed(seed)
    output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
    loss(output).backward()
    return gradients_of(model)


def gradients_of(model):
    return {
        n: p.grad.float().cpu().numpy() for n, p in model.named_parameters() if p.grad is not None
    }


def assert_same(actual, expected, atol=1e-6):
    assert set(actual) == set(expected)
    assert expected
    for name, value in expected.items():
        np.testing.assert_allclose(np.float32(actual[name]), value, 1e-4, atol, err_msg=name)


def assert_equal_training(model, plain):
    """Weights, buffers and gradients, bit for bit."""
    for of in (torch.nn.Module.state_dict, lambda m: {n: p.grad for n, p in m.named_parameters()}):
        torch.testing.assert_close(of(model), of(plain), rtol=0, atol=0)


def lowest(session):
    """The recompute options of a session, with the plan of the lowest peak taken."""
    session.recompute.plan = session.recompute.frontier()[-1]
    return session.recompute
