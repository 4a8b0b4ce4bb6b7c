"""Speed and memory, as ratios to other libraries in the same run."""
