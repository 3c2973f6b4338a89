"""Fits that take no gradient step, and the held-out answers that judge them."""
