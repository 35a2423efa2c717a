"""Decodes two branches of one prompt from K/V on the server. Usage: python decode.py [HOST:PORT]"""

import sys

import numpy as np

import attnd

prompt, length, heads, d = 500, 532, 4, 64
q, k, v = np.random.default_rng(0).standard_normal((3, 2, length, heads, d), np.float32)
k[1, :prompt], v[1, :prompt] = k[0, :prompt], v[0, :prompt]

# Without an address, this starts a server that ends when the program does.
address = sys.argv[1] if len(sys.argv) > 1 else attnd.serve().address

with attnd.Client(address) as client:
    first = client.create_cache(layers=1, kv_heads=heads, head_dim=d, dtype="float32")
    first.append(0, k[:1, :prompt], v[:1, :prompt])
    branches = [first, first.fork()]  # They share the prompt's memory.

    for i in range(prompt, length):
        results = client.attend_many(  # One round trip, with one token of each branch.
            cache.step(0, *(x[b : b + 1, i : i + 1] for x in (q, k, v)))
            for b, cache in enumerate(branches)
        )

    expected = client.attention(q[:, -1:], k, v)  # The last step again, sending all of k and v.

out = np.concatenate([result.out for result in results])
np.testing.assert_allclose(out, expected.out, atol=1e-5)
sent = sum(result.stats.memory.input_bytes for result in results)
print(f"a step sent {sent} bytes, and without caches {expected.stats.memory.input_bytes}")
