"""The request that the tests of splitting share, and the options that they try on it."""

import numpy as np

_random = np.random.default_rng(2)
SHAPE = dict(batch=3, q_len=37, kv_len=53, heads=6, kv_heads=3, dv=32)
SCORES = _random.standard_normal((3, 6, 37, 53), np.float32)
OPTIONS = {
    "plain": {},
    "per_sequence": dict(causal=True, q_offset=[0, 9, -4], k_offset=[3, 0, 1]),
    "one_offset": dict(causal=True, q_offset=5, window=(9, 2), sink_tokens=2, softcap=2.0),
    "dropout": dict(dropout=0.3, seed=7, first_sequence=2, first_head=1, q_offset=[0, 9, -4]),
    "per_head": dict(alibi_slopes=_random.random(6), sinks=_random.standard_normal(6)),
    "slopes_of_each": dict(alibi_slopes=_random.random((3, 6))),
    "bias_and_mask": dict(bias=SCORES, mask=SCORES.T.copy().T > -1),
    "bias_of_heads": dict(bias=SCORES[0, :, :1], mask=SCORES[:, :1, :1] > -1),
    "bias_for_all": dict(bias=np.array(1.5, np.float32), mask=SCORES[0, 0] > -1),
    "ranges_and_blocks": dict(
        key_ranges=np.sort(_random.integers(-5, 60, (3, 37, 2), np.int32)),
        block_mask=SCORES[:, :, :4, :6] > -1,
        block_size=10,
    ),
}
# These have no backward pass.
INDICES = {
    "lists_of_heads": dict(key_indices=_random.integers(-1, 53, (3, 37, 3, 20), np.int32)),
    "one_list": dict(key_indices=_random.integers(-1, 53, (3, 37, 1, 20), np.int32), causal=True),
}


def parts_of(result):
    return len(result.stats.request_id.split(","))
