"""From a group to batches of tensors, and through their passes."""
