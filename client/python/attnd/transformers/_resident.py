"""What a Cache gives a model in place of a layer's K and V."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import grpc
import torch

from attnd import Error
from attnd.transformers._stand_in import StandIn

if TYPE_CHECKING:
    from attnd.transformers._latent_form import LatentForm
    from attnd.transformers._layer import Layer

# What a model that computes attention by hand may do first with its K or V.
_BY_HAND = {
    torch.ops.aten._to_copy.default,
    torch.ops.aten.expand.default,
    torch.ops.aten.transpose.int,
    torch.ops.aten.view.default,
}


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

    @property
    def past(self) -> int:
        """The tokens before this pass. A layer that shares K may get only its last queries."""
        return int(self.shape[2] - self._states.shape[2])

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
        if operator is torch.ops.aten.cat.default and (joined := Joined.of(*args)) is not None:
            return joined
        if operator in _BY_HAND:
            from attnd.transformers._by_hand import Followed  # That module imports this one.

            args = (Followed.of(args[0]), *args[1:])
            return Followed.__torch_dispatch__(operator, types, args, kwargs)
        return super().__torch_dispatch__(operator, types, args, kwargs)


class Joined(StandIn):
    """A Resident, followed by other keys or values that are in this process."""

    resident: Resident
    others: torch.Tensor

    @classmethod
    def of(cls, parts: Sequence[torch.Tensor], dim: int = 0) -> Joined | None:
        """Takes the arguments of torch.cat(). Returns None if they mean something else."""
        first, last = parts[0], parts[-1]
        if len(parts) != 2 or dim not in (2, -2) or not isinstance(first, Resident):
            return None
        batch, heads, length, d = first.shape
        if isinstance(last, StandIn) or (*last.shape[:2], *last.shape[3:]) != (batch, heads, d):
            return None
        joined = cls.shaped((batch, heads, length + last.shape[2], d), first.dtype, first.device)
        joined.resident, joined.others = first, last.to(first.dtype)
        return joined

    def materialize(self) -> torch.Tensor:
        raise reads_resident()


def reads_resident() -> Error:
    return Error(
        grpc.StatusCode.UNIMPLEMENTED,
        "the model reads keys or values that attnd.transformers.Cache keeps on the server. "
        'Load it with attn_implementation="attnd"; if it has that or refuses it, it needs a local '
        "cache",
    )
