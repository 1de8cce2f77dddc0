"""Pure functions on arrays. The public ones are exported from `jaxprec`."""
