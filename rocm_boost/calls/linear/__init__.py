"""A dense linear layer: `x @ weight.T + bias`."""
