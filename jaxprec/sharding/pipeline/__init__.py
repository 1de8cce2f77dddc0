"""`mesh.pipeline`: a traced loss cut into stages, which pass micro-batches on."""
