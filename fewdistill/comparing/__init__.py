"""Several methods on identical splits."""
