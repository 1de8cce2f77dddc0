"""What `jaxprec doctor` runs: the kernel checks in `checks/`, and a few steps of each model."""
