"""Runs attnd's kernels on PyTorch tensors, through their C interface and with nothing between."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

# A bundle has the first folder of each pair, and a checkout has the second.
_ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(_ROOT / "python"), str(_ROOT / "client" / "python")]
_LIBRARY_FOLDERS = _ROOT / "lib", _ROOT / "build" / "lib"

import attnd  # noqa: E402
from attnd.local import _library  # noqa: E402

_PAGE_TOKENS = 64
_PAGE_STRIDE_BYTES = 256  # The server uses the same stride.


class Forks(NamedTuple):
    """Each sequence is a fork of one cache, and takes its step as a request of its own."""

    shared_keys: int  # This is a multiple of 64. All forks use the first sequence's shared keys.
    kv_lens: tuple[int, ...]


def library() -> str:
    for folder in _LIBRARY_FOLDERS:
        if (path := folder / "libattnd_kernels.so").exists():
            return str(path)
    raise SystemExit("found no library: run cmake --build build --target attnd_kernels_c")


@functools.cache
def local() -> attnd.Local:
    return attnd.Local(library=library())


def _plan(
    backend: str, threads: int, tensors: Mapping[str, torch.Tensor], options: Mapping[str, Any]
) -> tuple[_library.Plan, bytes]:
    """Returns the plan for these tensors, and their addresses."""
    device = _library.open_device(library(), backend, threads if backend == "cpu" else 0)
    described = {
        name: _library.Tensor(str(x.dtype).removeprefix("torch."), x.shape, x.stride())
        for name, x in tensors.items()
    }
    listed = {
        name: [x] if isinstance(x, int | float) else torch.as_tensor(x).flatten().tolist()
        for name, x in options.items()
    }
    plan = _library.Plan(device, described, listed)
    return plan, plan.pack(*(x.data_ptr() for x in tensors.values()))


def _runner(
    backend: str,
    threads: int,
    tensors: Mapping[str, torch.Tensor],
    options: Mapping[str, Any],
    results: Sequence[str],
) -> Callable[[], tuple[torch.Tensor, ...]]:
    """Returns a function that runs the call on the default stream, and returns those tensors."""
    plan, data = _plan(backend, threads, tensors, options)
    scratch = tensors["q"].new_empty(plan.scratch_bytes_for(data), dtype=torch.uint8)

    def run() -> tuple[torch.Tensor, ...]:
        has_run = plan.run(data, scratch.data_ptr(), len(scratch), stream=0, seed=0)
        assert has_run
        return tuple(tensors[name] for name in results)  # Naming `tensors` keeps all of them alive.

    return run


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
    parts = {"k": k} if lies_in(v, k) else {"k": k, "v": v}
    parts = {name: x.view(pages, _PAGE_TOKENS, *x.shape[2:]) for name, x in parts.items()}
    if fp8:
        codes, scales = zip(*map(_quantized, parts.values()), strict=True)
        parts = dict(zip(parts, codes, strict=True))
        parts["page_scales"] = torch.stack(scales, 1).squeeze(-1)
    places = torch.randperm(pages, device=k.device)
    widths = [x[0].nbytes for x in parts.values()]
    pool = k.new_empty(pages, sum(widths), dtype=torch.uint8)
    for columns, x in zip(pool.split(widths, dim=1), parts.values(), strict=True):
        part = x.view(pages, -1).view(torch.uint8)
        for some, rows in zip(places.split(4096), part.split(4096), strict=True):
            columns[some] = rows  # A few at a time, since k and v may fill half of the GPU.
    strides = pool[0].nbytes // _PAGE_STRIDE_BYTES  # A page takes this many.
    tensors, start = {}, 0
    for name, x in parts.items():
        shape = ((pages - 1) * strides + 1, *x.shape[1:])
        steps = (_PAGE_STRIDE_BYTES // x.itemsize, *x.stride()[1:])
        tensors[name] = pool.view(x.dtype).as_strided(shape, steps, start // x.itemsize)
        start += x[0].nbytes
    table = (places * strides).int().view(len(k), -1)
    if forks:
        shared = forks.shared_keys // _PAGE_TOKENS
        table[1:, :shared] = table[0, :shared]
    return tensors | {"page_table": table, "host_page_table": table.cpu()}


def prepare(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    backend: str,
    paged: bool = False,
    fp8: bool = False,
    forks: Forks | None = None,
    threads: int = 1,
    dout: torch.Tensor | None = None,
    **options: Any,
) -> Callable[[], tuple[torch.Tensor, ...]]:
    """Returns a function that runs the attention, and returns (out,).

    With `dout` the forward pass runs now, and the function returns (dq, dk, dv).

    The tensors and the options are those of attnd.Client.attention(), and dropout's seed is 0.
    `backend` is "cpu", "cuda" or "cuda_portable". With `paged`, k and v are copied to shuffled
    pages first; their length is then a multiple of 64. `forks` needs that. With `fp8` the pages
    are FP8, or else all three tensors are.
    """
    tensors = _take_tensors(options)
    tensors["out"] = q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan)
    tensors["lse"] = q.new_empty(q.shape[:-1], dtype=torch.float32)
    inputs = {"q": q, "k": k, "v": v}
    if lies_in(v, k) and dout is None:
        options["value_dim"] = inputs.pop("v").shape[-1]
    if paged:
        inputs |= _shuffled_pages(k, v, forks, fp8)
        options["kv_lens"] = forks.kv_lens if forks else [k.shape[1]] * len(k)
    elif fp8:
        inputs = {name: x.to(torch.float8_e4m3fn) for name, x in inputs.items()}
        inputs["scales"] = tensors["lse"].new_ones(1, 3, k.shape[-2])
        tensors["out"] = tensors["out"].bfloat16()
    if "key_indices" in tensors:
        tensors["refused_indices"] = q.new_full((len(q),), -1, dtype=torch.int32)
    tensors |= inputs
    forward = _runner(backend, threads, tensors, options, ["out"])
    if dout is None:
        return forward
    forward()
    gradients = _unwritten_gradients(tensors, options)
    return _runner(backend, threads, tensors | gradients | {"dout": dout}, options, [*gradients])


def reference_gradients(
    dout: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
) -> dict[str, torch.Tensor]:
    """Returns the library's float64 dq, dk and dv, and with sinks each sequence's dsinks."""
    tensors = _take_tensors(options) | {"q": q, "k": k, "v": v, "dout": dout}
    tensors |= {"out": torch.empty_like(dout), "lse": torch.empty(q.shape[:-1])}  # Neither is read.
    gradients = _unwritten_gradients(tensors, options)
    plan, _ = _plan("cpu", 1, tensors | gradients, options)
    exact = {name: x.double() for name, x in gradients.items()}
    plan.run_reference(plan.pack(*(x.data_ptr() for x in (tensors | exact).values())), seed=0)
    return exact


def _take_tensors(options: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Turns a client's options into those of the C interface, and returns the tensors."""
    options["window_left"], options["window_right"] = options.pop("window", (-1, -1))
    options.pop("seed", None)
    names = "bias", "mask", "key_ranges", "block_mask", "key_indices"
    return {name: options.pop(name).contiguous() for name in names if name in options}


def _unwritten_gradients(
    tensors: Mapping[str, torch.Tensor], options: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    gradients = {f"d{x}": tensors[x].new_full(tensors[x].shape, torch.nan) for x in "qkv"}
    if "sinks" in options:
        ends = options.get("cu_seqlens_q")
        batch = len(tensors["q"]) if ends is None else len(ends) - 1
        gradients["dsinks"] = tensors["lse"].new_full((batch, len(options["sinks"])), torch.nan)
    return gradients
