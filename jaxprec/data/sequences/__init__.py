"""From cached tokens to batches: the held-out split, packing and masking."""
