"""What a model learns: a loss, and what is logged beside it."""
