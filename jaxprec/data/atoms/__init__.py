"""From structures to batches of padded graphs."""
