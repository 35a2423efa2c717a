"""attnctl reads the sparse patterns from files."""

import numpy as np
import pytest

from splits import INDICES, OPTIONS, SHAPE
from support import random_qkv
from test_attnctl_files import named, refuse, run  # noqa: F401

PATTERNS = OPTIONS["ranges_and_blocks"] | dict(key_indices=INDICES["one_list"]["key_indices"])


@pytest.mark.parametrize("dtype", [np.int32, ">i2", np.int64])
def test_positions_may_be_any_integers(cpu_client, run, dtype):  # noqa: F811
    qkv = random_qkv(**SHAPE)
    np.savez("in.npz", **named(qkv), key_ranges=PATTERNS["key_ranges"].astype(dtype))
    np.save("blocks.npy", PATTERNS["block_mask"])
    np.save("top.npy", PATTERNS["key_indices"].astype(dtype))
    flags = "--block-mask blocks.npy --block-size 10 --key-indices top.npy"
    run(f"--inputs in.npz {flags} --verify --out out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), cpu_client.attention(*qkv, **PATTERNS).out)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.float32(1), "expected integers"),
        (np.uint32(2**32 - 1), "element 0 is past the range of int32"),
        (np.int64(53), "key_indices: got 53"),
    ],
)
def test_bad_positions_are_named(refuse, value, cause):  # noqa: F811
    np.savez("in.npz", **named(random_qkv()), key_indices=np.full((2, 37, 1, 4), value))
    assert cause in refuse("--inputs in.npz")
