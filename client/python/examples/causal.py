"""Sends one causal request and checks it against NumPy. Usage: python causal.py [HOST:PORT]"""

import sys

import numpy as np

import attnd

length, heads, d = 512, 4, 64
random = np.random.default_rng(0)
q, k, v = (random.standard_normal((1, length, heads, d)).astype(np.float16) for _ in range(3))

# Without an address, this starts a server that ends when the program does.
address = sys.argv[1] if len(sys.argv) > 1 else attnd.serve().address

with attnd.Client(address) as client:
    result = client.attention(q, k, v, causal=True)

# The same the usual way, with the whole score matrix in memory.
scores = np.einsum("bqhd,bkhd->bhqk", q, k, dtype=np.float64) / np.sqrt(d)
weights = np.tril(np.exp(scores))
expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(axis=-1, keepdims=True), v)
np.testing.assert_allclose(result.out, expected, atol=2**-8)

stats = result.stats
print(f"out {result.out.shape} is within {np.abs(result.out - expected).max():.1e} of NumPy's")
print(f"{stats.kernel} took {stats.timing.kernel_seconds * 1e3:.2f} ms on {stats.device}")
