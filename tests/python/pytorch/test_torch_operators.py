"""PyTorch's own checks of each operator in torch.ops.attnd."""

import pytest

from drop_ins import randn
from oracle import torch

# isort: split
import attnd.torch

X, SLOPES, MASK = randn((2, 5, 2, 4), (2,), (1, 2, 5, 5))
ENDS, TABLE, LENGTHS = torch.tensor([0, 1, 4]), torch.tensor([[1], [0]]), torch.tensor([1, 3])
# Each operator's q, its tensors after v, and its keywords. With a table, k and v are two pages.
CALLS = {
    "masked_attention": (X, (MASK,), dict(causal=True, scale=0.3)),
    "flash_attention": (X[0], (SLOPES, ENDS, ENDS, TABLE), dict(window_left=1)),
    "model_attention": (X, (SLOPES, None, MASK[0, :, 0] > 0), dict(causal=True, left=2)),
}


@pytest.fixture(autouse=True)
def _use(cpu_client):
    attnd.torch.set_client(cpu_client)
    yield
    attnd.torch.set_client(None)


@pytest.mark.parametrize("name", CALLS)
def test_both_passes_pass_opcheck(cpu_client, name):
    q, others, keywords = CALLS[name]
    if name == "model_attention":
        pytest.importorskip("transformers")
        pytest.importorskip("attnd.transformers").register(cpu_client)
    forward, backward = (getattr(torch.ops.attnd, x).default for x in (name, f"{name}_backward"))
    qkv = [x.mT.contiguous().mT for x in (q, X, X.cos())]  # The results are dense all the same.
    out, lse = forward(*qkv, *others, **keywords)
    torch.library.opcheck(backward, (out.cos(), None, out, lse, *qkv, *others), keywords)
    leaves = [x.requires_grad_() for x in qkv]
    torch.library.opcheck(forward, (*leaves, *others), keywords)


def test_dropout_and_the_gradients_of_a_bias_and_through_lse_pass_opcheck():
    operators, seed = torch.ops.attnd, torch.tensor(7)
    leaves = [x.clone().requires_grad_() for x in (X, X, X.cos(), MASK)]
    tensors = *leaves, None, None, None, seed
    keywords = dict(dropout=0.2, lse_gradient=True)
    torch.library.opcheck(operators.masked_attention.default, tensors, keywords)
    tensors = [x if x is None else x.detach() for x in tensors]
    out, lse = operators.masked_attention(*tensors, **keywords)
    arguments = out.cos(), lse.cos(), out, lse, *tensors
    keywords["bias_gradient"] = True
    torch.library.opcheck(operators.masked_attention_backward.default, arguments, keywords)
    keywords = dict(dropout=0.2, q_len=5, kv_len=3)
    torch.library.opcheck(operators.dropout_signs.default, (X, seed, None, None), keywords)


def test_the_operators_of_a_kvcache_pass_opcheck():
    slots = X[:, :1], X, X[:, :2], X[0, :, 0], LENGTHS, None, None, TABLE
    torch.library.opcheck(torch.ops.attnd.kvcache_slots.default, slots)
    torch.library.opcheck(torch.ops.attnd.kvcache_attention.default, (X, X, X.cos(), LENGTHS))
