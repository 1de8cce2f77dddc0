"""From the files that people have to documents and structures."""
