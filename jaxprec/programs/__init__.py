"""Programs: what a traced one calls, how it is compiled, and what a compiled one holds."""
