"""Drop-ins for PyTorch's and FlashAttention's functions, computed by attnd.

attnd.torch.set_client(attnd.Client("127.0.0.1:50051"))  # Or attnd.Local().
out = attnd.torch.scaled_dot_product_attention(q, k, v, is_causal=True)
"""

from attnd.torch import _pytorch_flash
from attnd.torch._default_client import get_client, set_client
from attnd.torch._flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from attnd.torch._sdpa import scaled_dot_product_attention

_pytorch_flash.register()

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "get_client",
    "scaled_dot_product_attention",
    "set_client",
]
