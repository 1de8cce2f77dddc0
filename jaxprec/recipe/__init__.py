"""From a recipe to a run. The only package that knows YAML."""
