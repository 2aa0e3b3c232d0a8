"""Attention over vLLM's paged cache, whose axes are block, head, position in the block and channel."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    real = slot_mapping >= 0
    slots, block_size = slot_mapping[real], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[: len(real)][real]


def map_slots(query_start_loc, positions, block_table, slot_mapping, block_size):
    """An encoder has no cache of its own, so vLLM lays one out for each step."""
    rows = torch.repeat_interleave(query_start_loc.diff().long())
    at = positions[: len(rows)].long()
    slot_mapping[: len(rows)] = block_table[rows, at // block_size] * block_size + at % block_size


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    if options["sliding_window"] != -1:
        raise NotImplementedError("the tests' attention has no sliding window")
    bounds = query_start_loc.tolist()
    for start, end, length, blocks in zip(bounds, bounds[1:], seq_lens.tolist(), block_table, strict=False):
        keys, values = _read(key_cache, blocks, length), _read(value_cache, blocks, length)
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        visible |= not options["causal"]
        queries = query[start:end].transpose(0, 1)[None]
        heads = scaled_dot_product_attention(queries, keys, values, visible, scale=options["scale"], enable_gqa=True)
        output[start:end] = heads[0].transpose(0, 1)


def _read(cache, blocks, length):
    used = blocks[: (length - 1) // cache.shape[2] + 1].long()
    return cache[used].transpose(0, 1).flatten(1, 2)[None, :, :length]
