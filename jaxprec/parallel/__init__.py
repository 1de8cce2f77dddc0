"""Meshes, sharding rules and collectives. Internal; knows no number format."""
