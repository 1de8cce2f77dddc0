"""One training step of the same model and batch, as each library would run it."""
