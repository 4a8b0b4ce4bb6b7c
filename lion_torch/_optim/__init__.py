"""The optimizer as torch.optim sees it: groups, state, and loading."""
