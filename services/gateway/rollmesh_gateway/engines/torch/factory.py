"""The decoder that suits a model."""

from typing import Any

from rollmesh.models.tree_attention.support import enable_tree_attention
from rollmesh_gateway.engines.torch.decoder import Decoder
from rollmesh_gateway.engines.torch.prefix_cache import CountTokens
from rollmesh_gateway.engines.torch.row_decoder import RowDecoder
from rollmesh_gateway.engines.torch.tree_decoder import TreeDecoder


def make_decoder(model: Any, cache_tokens: int, max_batch_size: int, count: CountTokens) -> Decoder:
    if enable_tree_attention(model):
        return TreeDecoder(model, cache_tokens, max_batch_size, count)
    return RowDecoder(model, cache_tokens)
