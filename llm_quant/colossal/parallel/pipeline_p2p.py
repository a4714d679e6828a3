"""A pipeline's activations and their gradients, in few bits."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from colossalai.pipeline.p2p import (
    P2PMetadata,
    PipelineP2PCommunication,
    TensorMetadata,
    create_send_metadata,
)

from llm_quant.colossal.parallel.quantized_collectives import Exchange
from llm_quant.precision.formats.codec import Codec

HIDDEN = "hidden"  # the one tensor that a stage passes on
_LIKE = "like"


class RoundedP2P:
    """Stands in for a schedule's `comm`, whose methods are named `send_…`, `recv_…` or `send_…_recv_…`.

    The schedule sends a message's shape once, and then hands it back to the receiving call. Passes without
    gradients travel as they are, so that validation scores the model itself.
    """

    def __init__(self, plain: PipelineP2PCommunication, codec: Codec, exchange: Exchange) -> None:
        self._plain, self._codec, self._exchange = plain, codec, exchange

    def __getattr__(self, name: str) -> Callable:
        return functools.partial(self._call, name) if torch.is_grad_enabled() else getattr(self._plain, name)

    def _call(self, name: str, first: Any, *rest: Any, **options: Any) -> Any:
        if name.startswith("send"):
            first = self._pack(name, first[HIDDEN], options["send_metadata"])
        like = None
        if (known := options.get("metadata_recv")) is not None:
            (like,) = known.tensor_metadata
            options["metadata_recv"] = self._packed_metadata(like)
        result = getattr(self._plain, name)(first, *rest, **options)
        if "recv" not in name:
            return result
        received, handles = result
        return {HIDDEN: self._unpack(received[HIDDEN], like or received[_LIKE])}, handles

    def _pack(self, name: str, tensor: torch.Tensor, with_shape: bool) -> dict[str, Any]:
        codec, exchange = self._codec, self._exchange
        dither = exchange.dither(codec, exchange.keys([name]), [tensor], self._plain.stage_manager.stage)
        packed: dict[str, Any] = {HIDDEN: codec.encode(codec.to_rows([tensor.detach()]), dither)}
        if with_shape:
            packed[_LIKE] = TensorMetadata(tuple(tensor.shape), tensor.dtype, tensor.requires_grad)
        return packed

    def _packed_metadata(self, like: TensorMetadata) -> P2PMetadata:
        shape = self._codec.rows_in(math.prod(like.shape)), self._codec.row_bytes
        return create_send_metadata({HIDDEN: torch.empty(shape, dtype=torch.uint8, device="meta")})

    def _unpack(self, message: torch.Tensor, like: TensorMetadata) -> torch.Tensor:
        (flat,) = self._codec.from_rows(self._codec.decode(message, like.dtype), [math.prod(like.shape)])
        return flat.view(like.shape).detach().requires_grad_(like.requires_grad)
