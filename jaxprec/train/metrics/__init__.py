"""From a step's numbers to the screen, `metrics.jsonl`, TensorBoard and the plot."""
