"""What the tests of attnd.Local share."""

import contextlib
import itertools
import random

import grpc

import attnd
import support
from oracle import torch


def need(device, local):
    """Skips the test unless PyTorch and the kernels can both use the device."""
    if device == "cpu":
        return
    if not torch.cuda.is_available():
        support.skip_without_gpu("PyTorch sees none", built_for_one=False)
    try:
        local.attention(*[torch.ones(1, 1, 1, 8, device=device)] * 3)
    except attnd.Error as error:
        if "built without CUDA" not in error.message:
            raise
        support.skip_without_gpu(error.message, built_for_one=False)


def assert_same_bits(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            bits = [x.detach().cpu().flatten().contiguous().view(torch.uint8) for x in (a, b)]
            assert torch.equal(*bits), (a.cpu().float() - b.cpu().float()).abs().max()


def both_passes(client, dout, q, k, v, options, more=None):
    """Returns all results. `more` has the backward pass's own options, or is None to omit it."""
    result = client.attention(q, k, v, **options)
    if more is None:
        return [result.out, result.lse]
    g = client.attention_backward(dout, q, k, v, result.out, result.lse, **options, **more)
    return [result.out, result.lse, g.dq, g.dk, g.dv, g.dsinks, g.dbias]


@contextlib.contextmanager
def never_waiting():
    """Makes PyTorch raise where it would wait for a GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def is_refused_in_a_graph(match):
    return support.fails(grpc.StatusCode.UNIMPLEMENTED, f"{match}.* CUDA graph")


def pretend_to_capture(monkeypatch):
    """Has the drop-ins plan for tensors on the CPU as they do on a GPU, during a capture."""
    monkeypatch.setattr("attnd.torch._operator.stays_on_gpu", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


def relaid(rng, x):
    """Returns the same values in another layout."""
    if x is None or x.ndim < 3:
        return x
    match rng.choice(["dense", "heads first", "padded", "shifted", "columns apart"]):
        case "heads first":
            return x.transpose(-2, -3).contiguous().transpose(-2, -3)
        case "padded":
            whole = x.new_empty((*x.shape[:-2], x.shape[-2] + 1, x.shape[-1] + 16))
            return whole[..., :-1, :-16].copy_(x)
        case "shifted":
            return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
        case "columns apart":
            return x.new_empty((*x.shape, 2))[..., 0].copy_(x)
    return x


def draw(seed, device):
    """Returns the arguments of both_passes() after the client: any options, in any layouts."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    longest = 40 if device == "cpu" else 700
    batch, kv_heads, d = rng.choice([1, 2, 5]), rng.randint(1, 2), rng.choice([5, 64, 128, 192])
    heads, dv = kv_heads * rng.choice([1, 3, 4]), rng.choice([d, d, 3])
    q_len, kv_len = rng.choice([1, rng.randint(1, longest)]), rng.randint(1, 4 * longest)
    rows, keys, options = (batch, q_len), (batch, kv_len), {}
    if seed % 3 == 0:
        for name, most in ("cu_seqlens_q", q_len), ("cu_seqlens_k", kv_len):
            lengths = [rng.choice([0, rng.randint(0, most)]) for _ in range(batch - 1)]
            lengths.insert(rng.randrange(batch), most)
            options[name] = list(itertools.accumulate(lengths, initial=0))
        rows, keys = options["cu_seqlens_q"][-1:], options["cu_seqlens_k"][-1:]

    def anywhere(x):
        return rng.choice([x.tolist(), x.numpy(), x, x.to(device)])

    def scores(x):
        x = rng.choice([relaid(rng, x.to(device)), x])
        return x.expand(batch, heads, q_len, kv_len) if rng.random() < 0.3 else x

    firsts = torch.randint(kv_len, (*rows, 1), dtype=torch.int32)
    choices = dict(
        causal=True,
        scale=0.2,
        window=(rng.randint(0, kv_len), None),
        sink_tokens=2,
        q_offset=anywhere(torch.randint(kv_len, (batch,))),
        alibi_slopes=anywhere(torch.rand(rng.choice([1, batch]), heads)),
        sinks=anywhere(torch.randn(heads)),
        bias=scores(torch.randn(1, heads, q_len, rng.choice([1, kv_len]))),
        mask=scores(torch.rand(batch, 1, q_len, kv_len) < 0.7),
        key_ranges=torch.cat([firsts, firsts + kv_len // 2], -1).to(device),
        block_mask=(torch.rand(-(-q_len // 16), -(-kv_len // 16)) < 0.7).to(device),
    )
    options |= {name: value for name, value in choices.items() if rng.random() < 0.2}
    options["block_size"] = 16
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16, torch.bfloat16])
    more = dict(bias_gradient="bias" in options)
    match seed % 8:
        case 1:
            options |= dict(dropout=0.3, seed=2**64 - seed, first_sequence=3, first_head=1)
        case 2:
            more["dlse"] = relaid(rng, torch.randn(*rows, heads).to(device))
        case 3 if seed % 3:
            indices = torch.randint(-1, kv_len, (*rows, kv_heads, 9), dtype=torch.int32)
            options["key_indices"], more = indices.to(device), None
        case 4:
            dtype, more = torch.float8_e4m3fn, None
            options |= dict(q_scale=0.3, k_scale=anywhere(torch.rand(batch, kv_heads)))
    shapes = (*rows, heads, dv), (*rows, heads, d), (*keys, kv_heads, d), (*keys, kv_heads, dv)
    dout, q, k, v = (relaid(rng, torch.randn(x).to(device, dtype)) for x in shapes)
    if seed % 5 == 0:
        options["value_dim"], v = dv, None
    elif seed % 7 == 0 and seed % 3:  # All sequences share their keys.
        k, v = (x[:1].expand(x.shape) for x in (k, v))
    return dout, q, k, v, options, more
