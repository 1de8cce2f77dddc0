"""From a recipe to a run. The only part that knows YAML."""
