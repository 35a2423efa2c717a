"""The blocking client."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, Self, Unpack, cast, overload

from attnd._base_client import BaseClient
from attnd._blocks import Blocks
from attnd._errors import Error
from attnd._result import ArrayT, BatchResult, Gradients, Result
from attnd.cache import _saved, _spec
from attnd.cache._cache import AsyncCache, Cache
from attnd.cache._spec import CacheOptions
from attnd.cache._steps import Step
from attnd.transport._blocking import BLOCKING, run
from attnd.v1.attention_pb2 import GetServerInfoResponse
from attnd.v1.saved_pb2 import SavedContext
from attnd.wire._options import BackwardOptions, BatchOptions, Options
from attnd.wire._tensors import Array


class Client(BaseClient):
    """A client of one attnd service. It connects on first use, and threads may share it.

    Calls go in turn to the replicas that are serving. A call that fails raises Error. The client
    reads its files again when the server refuses the token or can't be reached, so it outlives
    their rotation.

    Args:
        address: HOST:PORT, where each address of HOST is a replica; unix:PATH; or any other target
            that gRPC resolves, such as ipv4:IP:PORT,IP:PORT.
        timeout: Seconds for each call of the client and of its caches, retries included, unless the
            call gives its own. By default there is no limit.
        connections: The most that one large attention(), or one large step, is spread over.
        shared_memory: Moves tensors through memory that is shared with a server on this host,
            which needs --region-socket. See also empty().
        cuda_ipc: Lets a server on this host attend to PyTorch's CUDA tensors where they lie. It
            needs --cuda-ipc. A call first waits for the current stream.
        max_retries: How often one call is sent again: when its server is unavailable, or is full
            and names a delay.
        retry_budget: The retries that all calls together may make in a row. Ten successes earn one
            back.
        tls: Without it, nothing is encrypted.
        token: A bearer token.
        token_file: Or else a file, whose first token is used.
        allow_token_without_tls: Lets the token leave this machine without `tls`, for a network that
            something else encrypts, such as a service mesh.
    """

    _runtime = BLOCKING

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Releases the caches, closes the connections, and cancels the calls that are under way."""
        run(self._close())

    def info(self, *, timeout: float | None = None) -> GetServerInfoResponse:
        """Returns the server's version, boot id, features, devices and limits."""
        return run(self._info(timeout))

    def attention(
        self,
        q: ArrayT,
        k: Array,
        v: Array | None,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Result[ArrayT]:
        """Computes softmax(scale * q k^T) v on the server. Autograd doesn't follow it.

        Args:
            q: [batch, q_len, heads, d], in float32, float16, bfloat16 or float8_e4m3fn. For the
                last of these, out is bfloat16.
            k: [batch, kv_len, kv_heads, d], in q's dtype. kv_heads divides heads.
            v: [batch, kv_len, kv_heads, dv], in q's dtype. None with the option value_dim.
            timeout: Seconds for the whole call, retries included. Defaults to the client's.
            **options: attnd.Options describes them.
        """
        return run(self._attention(q, k, v, options, timeout))

    def attention_backward(
        self,
        dout: Array,
        q: ArrayT,
        k: Array,
        v: Array | None,
        out: Array,
        lse: Array,
        *,
        timeout: float | None = None,
        **options: Unpack[BackwardOptions],
    ) -> Gradients[ArrayT]:
        """Returns the gradients of attention(q, k, v, **options). The server keeps nothing.

        `alibi_slopes` are constants, and get none. `bias` gets one with `bias_gradient=True`.

        Args:
            dout: The gradient of a loss with respect to out, in out's dtype and shape.
            q: As in the forward pass.
            k: The same.
            v: The same.
            out: The forward pass's result.
            lse: The same.
            timeout: Seconds for the whole call, retries included. Defaults to the client's.
            **options: Those of the forward pass, and those in attnd.BackwardOptions.
        """
        tensors = dict(q=q, k=k, v=v, dout=dout, out=out, lse=lse)
        return run(self._attention_backward(tensors, options, timeout))

    def attention_blocks(
        self,
        q: ArrayT,
        k: Array,
        v: Array | None,
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Blocks[ArrayT]:
        """Works as attention() does, but yields the output in blocks and never holds it whole.

        The blocks come in order, some while the inputs are still uploading. They are valid only
        once the iteration has ended without an error, and the iterator then has `stats`.
        """
        request = self._block_request(q, k, v, options)
        return Blocks(self._connection, request, self._deadline(timeout))

    def create_cache(
        self, *, timeout: float | None = None, **options: Unpack[CacheOptions]
    ) -> Cache:
        """Makes an empty K/V cache on the next replica that is serving.

        Keyword Args:
            layers: 1 to 1024. Each has a length of its own.
            kv_heads: Of k and v. One value, or one for each layer.
            head_dim: Of q and k. One value, or one for each layer.
            dtype: float32, float16 or bfloat16: the name, or a dtype of NumPy or PyTorch.
            value_dim: Of v. One value, or one for each layer. Defaults to head_dim.
            kv_dtype: With float8_e4m3fn, the server rounds K and V to FP8 as it appends, which
                about halves their memory. Steps and read() still use `dtype`.
            value_in_key: Makes v the first value_dim columns of k. Steps then give no v.
            window: One value, or one for each layer. A query sees this many keys before its own,
                and the layer frees those further back. None, the default, keeps all.
            sink_tokens: One value, or one for each layer: first keys that outlast the window.
            rollback_tokens: How many tokens truncate() can take off a layer with a window.
            reserve_tokens: Takes the memory for this many tokens of each layer now.
            lease: The seconds for which the cache outlives a client that has died. Defaults to 60.
                It is renewed in the background.
        """
        request = _spec.encode(options)
        return Cache._of(run(self._create_cache(request, self._deadline(timeout))))

    def open_cache(self, name: str, *, lease: float = 60.0, timeout: float | None = None) -> Cache:
        """Makes a private fork of a saved context, on the next replica that is serving.

        Whatever happens to the saved context later, the fork stays as it is.

        Args:
            name: As given to Cache.save(), by any process of this tenant.
            lease: As in create_cache().
            timeout: Seconds for the whole call, retries included. Defaults to the client's.
        """
        return Cache._of(run(self._open_cache(name, lease, timeout)))

    def list_saved(self, *, timeout: float | None = None) -> list[SavedContext]:
        """Returns this tenant's saved contexts, sorted by name."""
        return run(_saved.list_all(self._connection, self._deadline(timeout)))

    def delete_saved(self, name: str, *, timeout: float | None = None) -> bool:
        """Deletes a saved context. Caches that were opened from it go on.

        Returns False if nothing had that name, which may also follow from a retry of this call.
        """
        return run(_saved.delete(self._connection, name, self._deadline(timeout)))

    @overload
    def attend_many(
        self,
        steps: Iterable[Step[ArrayT]],
        *,
        return_exceptions: Literal[False] = False,
        timeout: float | None = None,
    ) -> list[Result[ArrayT]]: ...

    @overload
    def attend_many(
        self,
        steps: Iterable[Step[ArrayT]],
        *,
        return_exceptions: bool,
        timeout: float | None = None,
    ) -> list[Result[ArrayT] | Error]: ...

    def attend_many(
        self,
        steps: Iterable[Step[ArrayT]],
        *,
        return_exceptions: bool = False,
        timeout: float | None = None,
    ) -> Sequence[Result[ArrayT] | Error]:
        """Runs steps on any caches, with one message to each server where they fit.

        Steps on the same layer of a cache run in order, with a round trip for each append. A step
        that fails doesn't stop the others, except that a failed append aborts the later steps on
        its layer. Four or more steps that differ only in their caches and in the contents of their
        tensors share one request, and its stats. attend_batch() does the same with less work.

        Args:
            steps: From Cache.step().
            return_exceptions: Puts each failed step's Error in its place. By default the first is
                raised, once all steps have ended.
            timeout: Seconds for all, retries included.
        """
        return run(self._attend_many(steps, return_exceptions, timeout))

    def attend_batch(
        self,
        caches: Sequence[Cache | AsyncCache],
        layer: int,
        q: ArrayT | None,
        k: Array | None = None,
        v: Array | None = None,
        *,
        return_exceptions: bool = False,
        timeout: float | None = None,
        **options: Unpack[BatchOptions],
    ) -> BatchResult[ArrayT]:
        """Runs a step on the same layer of many caches, as one request. Row i is caches[i]'s.

        Each row gets the bits that Cache.attend() would give it, and succeeds or fails by itself.
        The caches may have any lengths, and may lie on any servers.

        Args:
            caches: Of the same heads and dims. A step that appends names each once.
            layer: From 0.
            q: [len(caches), q_len, heads, head_dim], or None to append only.
            k: [len(caches), tokens, kv_heads, head_dim].
            v: [len(caches), tokens, kv_heads, value_dim].
            return_exceptions: Puts each failed row's Error in the result's `errors`. By default
                the first is raised, once all rows have ended.
            timeout: Seconds for all, retries included.
            **options: Those of Cache.attend(). `position`, the offsets and `alibi_slopes` may
                have a value for each row. The last axis of `bias` and `mask` is at least as long
                as each cache after the step, and a cache of n keys uses its last n columns.
        """
        step = self._batch_step(caches, layer, (q, k, v), options, return_exceptions, timeout)
        try:
            return cast("BatchResult[ArrayT]", self.attend_many([step])[0])
        except KeyboardInterrupt:  # It may come after the step has ended.
            step.retract()
            raise
