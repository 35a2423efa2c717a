"""The client of attnd: exact attention over gRPC, for NumPy arrays and PyTorch tensors.

with attnd.Client("127.0.0.1:50051") as client:
    result = client.attention(q, k, v, causal=True)
"""

from attnd._async_client import AsyncClient
from attnd._blocks import AsyncBlocks, Blocks
from attnd._client import Client
from attnd._errors import Error
from attnd._result import BatchResult, Block, Gradients, Result
from attnd._serve import Server, serve
from attnd._sharded_cache import AsyncShardedCache, ShardedCache
from attnd.cache._cache import AsyncCache, Cache
from attnd.cache._saved import LayerKeys
from attnd.cache._spec import CacheOptions
from attnd.cache._steps import Step
from attnd.local._local import Local
from attnd.split._merge import merge
from attnd.transport._credentials import Tls
from attnd.v1.attention_pb2 import GetServerInfoResponse as ServerInfo
from attnd.v1.cache_pb2 import CacheInfo
from attnd.v1.saved_pb2 import SavedContext
from attnd.v1.stats_pb2 import Stats
from attnd.wire._options import BackwardOptions, BatchOptions, Options, StepOptions

__all__ = [
    "AsyncBlocks",
    "AsyncCache",
    "AsyncClient",
    "AsyncShardedCache",
    "BackwardOptions",
    "BatchOptions",
    "BatchResult",
    "Block",
    "Blocks",
    "Cache",
    "CacheInfo",
    "CacheOptions",
    "Client",
    "Error",
    "Gradients",
    "LayerKeys",
    "Local",
    "Options",
    "Result",
    "SavedContext",
    "Server",
    "ServerInfo",
    "ShardedCache",
    "Stats",
    "Step",
    "StepOptions",
    "Tls",
    "merge",
    "serve",
]
__version__ = "0.2.0"
