"""Runs attnd's kernels on PyTorch tensors, through libattnd_bench.so."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

_SIZES = ("threads", "batch", "q_len", "kv_len", "heads", "kv_heads", "head_dim", "value_dim")
_LISTS = {
    "q_offset": torch.int64,
    "k_offset": torch.int64,
    "alibi_slopes": torch.float32,
    "sinks": torch.float32,
    "cu_seqlens_q": torch.int64,
    "cu_seqlens_k": torch.int64,
}
_PAGE_TOKENS = 64
_PAGE_STRIDE_BYTES = 256
_SCRATCH_BYTES = 64 << 20


class _Array(ctypes.Structure):
    """Mirrors Array in abi.cc."""

    _fields_ = (
        ("dtype", ctypes.c_char_p),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 4),
        ("data", ctypes.c_void_p),
    )

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Array":
        dtype = str(tensor.dtype).removeprefix("torch.").encode()
        return cls(dtype, tensor.ndim, tuple(tensor.shape), tensor.data_ptr())


class _Call(ctypes.Structure):
    """Mirrors Call in abi.cc."""

    _fields_ = (
        ("backend", ctypes.c_char_p),
        ("dtype", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in (*_SIZES, "causal", "window_left")),
        ("softcap", ctypes.c_double),
        ("cu_seqlens", ctypes.POINTER(ctypes.c_int64)),
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "lse")),
        ("page_table", ctypes.c_void_p),
        ("pool_bytes", ctypes.c_int64),
        ("scratch", ctypes.c_void_p),
        ("scratch_bytes", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("dout", "dq", "dk", "dv")),
        ("deterministic", ctypes.c_int64),
        *((name, _Array) for name in ("bias", "mask")),
        *((name, ctypes.c_void_p) for name in ("host_page_table", "kv_lens")),
        ("dropout", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("page_scales", "scales")),
        *((name, _Array) for name in ("key_ranges", "block_mask", "key_indices", "refused")),
    )


class Forks(NamedTuple):
    """Each sequence is a fork of one cache, and takes its step as a request of its own."""

    shared_keys: int  # This is a multiple of 64. All forks use the first sequence's shared keys.
    kv_lens: tuple[int, ...]


class Gradients(NamedTuple):
    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor
    dsinks: torch.Tensor  # The shape is [batch, heads], or [batch, 0] without sinks.


class _GradientCall(ctypes.Structure):
    """Mirrors GradientCall in abi.cc."""

    _fields_ = (
        ("step", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("threads", "causal", "left", "right", "sink_tokens")),
        *((name, ctypes.c_double) for name in ("scale", "softcap")),
        *((name, _Array) for name in ("q", "k", "v", "bias", "mask", *_LISTS)),
        *((name, _Array) for name in ("dout", "out", "lse", *Gradients._fields)),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    root = Path(__file__).resolve().parents[2]
    # A bundle has the first folder, and a checkout has the second.
    for folder in (root / "lib", root / "build" / "lib"):
        if (path := folder / "libattnd_bench.so").exists():
            library = ctypes.CDLL(str(path))
            library.AttndRun.restype = library.AttndRunGradients.restype = ctypes.c_char_p
            return library
    raise SystemExit("libattnd_bench.so is missing: run cmake --build build --target attnd_bench")


def _quantized(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes and the scales that an FP8 cache keeps of rows that are not all zeros."""
    scales = (x.abs().amax(-1, keepdim=True).double() / 448).log2().ceil().exp2().float()
    return (x / scales).to(torch.float8_e4m3fn), scales


def lies_in(v: torch.Tensor, k: torch.Tensor) -> bool:
    """Returns whether v is a view of k's first columns, as in latent attention."""
    return bool(v.data_ptr() == k.data_ptr() and v.stride() == k.stride())


def _shuffled_pages(
    k: torch.Tensor, v: torch.Tensor, forks: Forks | None, fp8: bool
) -> dict[str, torch.Tensor]:
    """Copies k and v to pages as the server lays them out: k, then v, then any scales."""
    pages = k.shape[0] * k.shape[1] // _PAGE_TOKENS
    places = torch.randperm(pages, device=k.device)
    parts = [k] if lies_in(v, k) else [k, v]
    if fp8:
        (k_codes, k_scales), (v_codes, v_scales) = _quantized(k), _quantized(v)
        parts = [k_codes, v_codes, k_scales, v_scales]
    parts = [part.view(pages, -1).view(torch.uint8) for part in parts]
    widths = [part.shape[1] for part in parts]
    pool = parts[0].new_empty(pages, sum(widths))
    for columns, part in zip(pool.split(widths, dim=1), parts, strict=True):
        for some, rows in zip(places.split(4096), part.split(4096), strict=True):
            columns[some] = rows  # A few at a time, since k and v may fill half of the GPU.
    table = (places * (pool[0].nbytes // _PAGE_STRIDE_BYTES)).int().view(len(k), -1)
    values = pool if lies_in(v, k) else pool[:, parts[0].shape[1] :]
    tensors = {"k": pool, "v": values, "page_table": table}
    if fp8:
        tensors["page_scales"] = tensors["v"][:, parts[1].shape[1] :]
    if forks:
        shared = forks.shared_keys // _PAGE_TOKENS
        table[1:, :shared] = table[0, :shared]
        tensors["kv_lens"] = torch.tensor(forks.kv_lens)
    return tensors | {"host_page_table": table.cpu()}


def prepare(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    backend: str,
    causal: bool = False,
    window_left: int = -1,
    softcap: float = 0,
    dropout: float = 0,
    cu_seqlens: Sequence[int] = (),
    bias: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    patterns: Mapping[str, torch.Tensor] | None = None,
    paged: bool = False,
    fp8: bool = False,
    forks: Forks | None = None,
    threads: int = 1,
    dout: torch.Tensor | None = None,
    deterministic: bool = True,
) -> Callable[[], tuple[torch.Tensor, ...]]:
    """Returns a function that validates, plans and runs the attention, and returns (out,).

    With `dout` the forward pass runs now, and the function returns (dq, dk, dv).

    The tensors are contiguous and [batch, length, heads, dim], or without the batch axis where
    `cu_seqlens` is given. `backend` is "cpu", "cuda" or "cuda_portable". With `paged`, k and v are
    copied to shuffled pages first; their length is then a multiple of 64. `forks` needs that.
    With `fp8` the pages are FP8, or else all three tensors are.
    `patterns` may hold key_ranges, key_indices, and a block_mask with blocks of 128.
    """
    if not (q.is_contiguous() and k.is_contiguous() and (v.is_contiguous() or lies_in(v, k))):
        raise ValueError("q, k and v must be contiguous, unless v is k's first columns")
    out = q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    scratch_bytes = _SCRATCH_BYTES + (0 if dout is None else 8 * q.numel())
    if fp8 and not paged:
        scratch_bytes += q.nbytes + k.nbytes + v.nbytes
        q, k, v = (tensor.to(torch.float8_e4m3fn) for tensor in (q, k, v))
        out = out.bfloat16()
    scratch = q.new_empty(scratch_bytes, dtype=torch.uint8)
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "scratch": scratch}
    if paged:
        tensors |= _shuffled_pages(k, v, forks, fp8)
    elif fp8:
        tensors["scales"] = lse.new_ones(3, k.shape[-2])
    call = _Call(
        backend=backend.encode(),
        dtype=str(q.dtype).removeprefix("torch.").encode(),
        threads=threads,
        batch=len(cu_seqlens) - 1 if cu_seqlens else q.shape[0],
        q_len=q.shape[-3],
        kv_len=k.shape[-3],
        heads=q.shape[-2],
        kv_heads=k.shape[-2],
        head_dim=q.shape[-1],
        value_dim=v.shape[-1],
        causal=causal,
        window_left=window_left,
        softcap=softcap,
        dropout=dropout,
        pool_bytes=tensors["k"].nbytes,
        scratch_bytes=scratch_bytes,
        deterministic=deterministic,
        cu_seqlens=(ctypes.c_int64 * len(cu_seqlens))(*cu_seqlens) if cu_seqlens else None,
        **{name: tensor.data_ptr() for name, tensor in tensors.items()},
    )

    refused = q.new_full((call.batch,), -1, dtype=torch.int32)
    for name, scores in {
        "bias": bias,
        "mask": mask,
        "refused": refused,
        **(patterns or {}),
    }.items():
        if scores is not None:
            tensors[name] = scores.contiguous()
            setattr(call, name, _Array.of(tensors[name]))

    def run(*results: str) -> tuple[torch.Tensor, ...]:
        if error := _library().AttndRun(ctypes.byref(call)):
            raise RuntimeError(error.decode())
        return tuple(tensors[name] for name in results)  # Naming `tensors` keeps all of them alive.

    if dout is None:
        return functools.partial(run, "out")
    run()
    gradients = {f"d{name}": torch.full_like(tensors[name], torch.nan) for name in "qkv"}
    for name, tensor in {"dout": dout, **gradients}.items():
        tensors[name] = tensor
        setattr(call, name, tensor.data_ptr())
    return functools.partial(run, *gradients)


def prepare_backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    reference: bool = False,
    threads: int = 1,
    **options: Any,
) -> Callable[[], Gradients]:
    """Runs the forward pass on the CPU, and returns a function that runs the backward pass.

    The options are those of attnd.Client.attention(). With `reference`, the function computes the
    library's float64 reference instead.
    """
    left, right = options.pop("window", (-1, -1))
    call = _GradientCall(
        threads=threads,
        causal=options.pop("causal", False),
        left=left,
        right=right,
        sink_tokens=options.pop("sink_tokens", 0),
        scale=options.pop("scale", q.shape[-1] ** -0.5),
        softcap=options.pop("softcap", 0),
    )
    tensors = {"dout": dout, "q": q, "k": k, "v": v}
    tensors |= {name: options.pop(name) for name in ("bias", "mask") if name in options}
    for name, dtype in _LISTS.items():
        tensors[name] = torch.as_tensor(options.pop(name, []), dtype=dtype).flatten()
    if options:
        raise TypeError(f"unknown options: {', '.join(options)}")

    ends = len(tensors["cu_seqlens_q"])
    dsinks = torch.empty(ends - 1 if ends else len(q), len(tensors["sinks"]))
    tensors["out"] = q.new_empty(*q.shape[:-1], v.shape[-1])
    tensors["lse"] = torch.empty(q.shape[:-1])
    for name, like in zip(Gradients._fields, (q, k, v, dsinks), strict=True):
        tensors[name] = like.new_full(
            like.shape, torch.nan, dtype=torch.float64 if reference else None
        )
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        setattr(call, name, _Array.of(tensor))

    def run(step: bytes) -> Gradients:
        call.step = step
        if error := _library().AttndRunGradients(ctypes.byref(call)):
            raise RuntimeError(error.decode())
        return Gradients(*(tensors[name] for name in Gradients._fields))

    run(b"forward")
    return functools.partial(run, b"reference" if reference else b"backward")
