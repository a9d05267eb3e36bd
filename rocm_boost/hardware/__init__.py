"""What GPUs there are: the architecture table, torch's devices and KFD topology."""
