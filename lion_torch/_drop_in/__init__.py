"""The classes of `lion_torch.optim`: those of torch.optim, with our step."""
