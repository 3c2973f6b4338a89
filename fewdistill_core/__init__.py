"""Plain PyTorch: networks, merging, matching, hypergradients and artifacts. Nothing here imports Lightning."""
