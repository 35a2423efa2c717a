"""A Llama with random weights, in transformers, as a child process of steps.py.

It prints a line when it is ready. Then each line of its input names a method of Model and its
keywords, as JSON, and is answered with a line of figures.
"""

import argparse
import contextlib
import functools
import json
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from package import LIBRARY, attnd
from processes import Figures
from workloads import DIM, HEADS, KV_HEADS

import attnd.transformers as attnd_transformers  # isort: skip

_NAMES = "num_hidden_layers", "hidden_size", "intermediate_size", "head_dim", "vocab_size"
SHAPES = {  # Those of Llama-3-8B and Llama-3.2-1B.
    "8b": dict(zip(_NAMES, (32, 4096, 14336, 128, 128256), strict=True)),
    "1b": dict(zip(_NAMES, (16, 2048, 8192, 64, 128256), strict=True)),
    "tiny": dict(zip(_NAMES, (2, 64, 64, 16, 256), strict=True)),
}
TOKENS_PER_TURN = 2  # A shared host can be a fifth slower for some tenths of a second.
_BLOCK = 1_000_003  # A prime, so that no two rows of a matrix are the same.


@functools.cache
def _local() -> attnd.Local:
    return attnd.Local(library=LIBRARY)


class Model:
    """A model that attends in one of several ways.

    "local" is sdpa, and "in_process" is attnd.Local. Both have a DynamicCache. "tcp" and "ipc" are
    a server and attnd's Cache.
    """

    def __init__(self, shape: str, device: str, address: str) -> None:
        self._device, self._address = torch.device(device), address
        self._clients: dict[str, attnd.Client] = {}
        self._caches: dict[str, Any] = {}  # By way.
        self._way = "local"  # The one in use.
        config = transformers.LlamaConfig(
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            max_position_embeddings=1 << 20,
            **SHAPES[shape],
        )
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
        self._model = model.to_empty(device=device).eval().requires_grad_(False)
        self._model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
        # Every process gets the same weights on any device, and sooner than from a generator.
        block = torch.randn(_BLOCK, generator=torch.Generator().manual_seed(0)) * 0.02
        block = block.to(device, torch.bfloat16)
        for index, weight in enumerate(self._model.parameters()):
            count = weight.numel()
            values = block.roll(7919 * index).repeat(-(-count // _BLOCK))[:count]
            weight.copy_(values.view_as(weight) + (weight.ndim == 1))  # Norms lie around 1.

    def generate(
        self, ways: list[str], batch: int, prompt: int, tokens: int, turns: int
    ) -> dict[str, Figures]:
        """Times a prompt and later tokens, with the ways in turns. Each way gets the same ids.

        Only a batch of one has its prompt timed, `turns` times. `cosine` compares the logits with
        those of the first way. `token_ratio` is the median of each token's time over that of the
        first way's in the same turn, since the host's speed drifts between turns.
        """
        prompts: dict[str, list[float]] = {way: [] for way in ways}
        for _ in range(1 + turns if batch == 1 else 1):  # The first warms up.
            for way in ways:
                self._start(way)
                prompts[way].append(self._pass(self._ids(batch, prompt))[0])
        passes: dict[str, list[tuple[float, torch.Tensor]]] = {way: [] for way in ways}
        for ids in self._ids(batch, tokens).split(TOKENS_PER_TURN, dim=1):
            for way in ways:
                self._use(way)
                passes[way] += self._decode(ids)
        figures = {}
        for way in ways:
            logits = passes[ways[0]][-1][1], passes[way][-1][1]
            figures[way] = {"prompt_ms": statistics.median(prompts[way][1:])} if batch == 1 else {}
            figures[way]["token_ms"] = statistics.median(ms for ms, _ in passes[way])
            pairs = zip(passes[way], passes[ways[0]], strict=True)
            figures[way]["token_ratio"] = statistics.median(a[0] / b[0] for a, b in pairs)
            figures[way]["cosine"] = torch.cosine_similarity(*logits, dim=-1).min().item()
            self._drop(way)
        return figures

    def step_sizes(self, way: str, keys: int) -> Figures:
        """Times one layer's step from the model's device, in us, by its number of new tokens."""

        def randn(tokens: int, heads: int) -> torch.Tensor:
            return torch.randn(1, tokens, heads, DIM, dtype=torch.bfloat16, device=self._device)

        figures = {}
        spec: Any = dict(layers=1, kv_heads=KV_HEADS, head_dim=DIM, dtype="bfloat16")
        with self._client(way).create_cache(**spec) as cache:
            cache.append(0, randn(keys, KV_HEADS), randn(keys, KV_HEADS))
            for tokens, count in (1, 200), (8, 50), (64, 20), (512, 5):
                q, k, v = (randn(tokens, heads) for heads in (HEADS, KV_HEADS, KV_HEADS))
                times: list[float] = []
                for _ in range(count if tokens <= keys else 0):
                    with self._timed(times):
                        cache.attend(0, q, k, v)
                cache.truncate(keys)
                if times:
                    figures[str(tokens)] = 1e3 * statistics.median(times)
        return figures

    def save_context(self, name: str, length: int) -> Figures:
        ids = self._ids(1, length)
        self._start("tcp")
        for part in ids.split(4096, dim=1):
            self._pass(part)
        self._caches["tcp"].save(name, self._model, ids)
        self._drop("tcp")
        return {}

    def take_context(self, way: str, name: str, length: int) -> Figures:
        """Opens the saved context. A local cache gets as many random keys, which cost the same."""
        self._drop(self._way)
        self._start(way)
        config = self._model.config
        shape = (1, config.num_key_value_heads, length, config.head_dim)
        began = time.perf_counter()
        if way == "local":
            k = torch.randn(shape, device=self._device).bfloat16()
            for layer in range(config.num_hidden_layers):
                self._caches[way].update(k.clone(), k.clone(), layer)
        else:
            self._caches[way] = attnd_transformers.Cache.open(name, self._model)
        return {
            "open_ms": 1e3 * (time.perf_counter() - began),
            "context_bytes": 2 * config.num_hidden_layers * torch.Size(shape).numel() * 2,
        }

    def decode(self, tokens: int) -> Figures:
        return {"token_ms": statistics.median(ms for ms, _ in self._decode(self._ids(1, tokens)))}

    def _client(self, way: str) -> attnd.Client:
        if way not in self._clients:
            self._clients[way] = attnd.Client(self._address, cuda_ipc=way == "ipc")
        return self._clients[way]

    def _start(self, way: str) -> None:
        """Gives the way a new cache, and uses it."""
        self._drop(way)
        if way in ("local", "in_process"):
            self._caches[way] = transformers.DynamicCache(config=self._model.config)
        else:
            self._caches[way] = attnd_transformers.Cache(self._model.config)
        self._use(way)

    def _use(self, way: str) -> None:
        self._way = way
        if way == "in_process":
            attnd_transformers.register(_local())
        elif way != "local":
            attnd_transformers.register(self._client(way))
        self._model.set_attn_implementation("sdpa" if way == "local" else "attnd")

    def _drop(self, way: str) -> None:
        if isinstance(cache := self._caches.pop(way, None), attnd_transformers.Cache):
            cache.reset()

    def _ids(self, batch: int, length: int) -> torch.Tensor:
        random = torch.Generator().manual_seed(length)
        ids = torch.randint(self._model.config.vocab_size, (batch, length), generator=random)
        return ids.to(self._device)

    def _decode(self, ids: torch.Tensor) -> list[tuple[float, torch.Tensor]]:
        """Returns the time and the logits of each token. One more comes first, and warms up."""
        self._pass(ids[:, :1])
        return [self._pass(token) for token in ids.split(1, dim=1)]

    def _pass(self, ids: torch.Tensor) -> tuple[float, torch.Tensor]:
        times: list[float] = []
        # PyTorch may otherwise choose cuDNN, which makes a new plan for each length.
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION), self._timed(times):
            output = self._model(ids, past_key_values=self._caches[self._way], logits_to_keep=1)
        return times[0], output.logits[:, -1].float()

    @contextlib.contextmanager
    def _timed(self, times_ms: list[float]) -> Iterator[None]:
        self._synchronize()
        began = time.perf_counter()
        yield
        self._synchronize()
        times_ms.append(1e3 * (time.perf_counter() - began))

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--address", required=True)
    parser.add_argument("--threads", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    answers, sys.stdout = sys.stdout, sys.stderr  # A library may print.
    with torch.no_grad():
        model = Model(args.shape, args.device, args.address)
        print("ready", file=answers, flush=True)
        for line in sys.stdin:
            method, keywords = json.loads(line)
            print(json.dumps(getattr(model, method)(**keywords)), file=answers, flush=True)


if __name__ == "__main__":
    main()
