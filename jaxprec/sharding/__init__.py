"""From a model's declarations: how parameters are stored and gathered, and gradients summed."""
