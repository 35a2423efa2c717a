"""What a Cache gives a model in place of a layer's K and V."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import grpc
import torch

from attnd import Error
from attnd.transformers._stand_in import StandIn

if TYPE_CHECKING:
    from attnd.transformers._latent_form import LatentForm
    from attnd.transformers._layer import Layer


class Resident(StandIn):
    """A layer's whole K or V, of [batch, kv_heads, length, d]. It has data only for new tokens."""

    layer: Layer
    _states: torch.Tensor
    is_sent = False  # Whether the server has the new tokens.
    latent_form: LatentForm | None = None  # What `unsent` was expanded from, if that can be kept.

    @classmethod
    def of(cls, layer: Layer, length: int, unsent: torch.Tensor) -> Resident:
        batch, heads, _, dim = unsent.shape
        resident = cls.shaped((batch, heads, length, dim), unsent.dtype, unsent.device)
        resident.layer, resident._states = layer, unsent
        return resident

    @property
    def unsent(self) -> torch.Tensor:
        """[batch, kv_heads, tokens, d]"""
        return self._states[:, :, :0] if self.is_sent else self._states

    def new_states(self) -> torch.Tensor:
        """Returns the new tokens, for a function that treats each token by itself."""
        if self.unsent.shape[2] == 0:  # The server has them already, as they were.
            raise reads_resident()
        return self.unsent

    def with_states(self, states: torch.Tensor) -> Resident:
        """Returns the whole result of such a function. The server then keeps that instead."""
        return Resident.of(self.layer, self.shape[2], states)

    def materialize(self) -> torch.Tensor:
        raise reads_resident()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.repeat.default:
            resident, counts = args
            if list(counts) == [1, *counts[1:2], 1, 1]:  # Only the heads, as in JetMoE.
                return resident.with_states(resident.new_states().repeat(counts))
        return super().__torch_dispatch__(operator, types, args, kwargs)


def reads_resident() -> Error:
    return Error(
        grpc.StatusCode.UNIMPLEMENTED,
        "the model reads keys or values that attnd.transformers.Cache keeps on the server. "
        'Load it with attn_implementation="attnd"; if it has that, it needs a local cache',
    )
