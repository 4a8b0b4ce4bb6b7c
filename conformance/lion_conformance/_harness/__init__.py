"""Vectors, and holding our backends and other optimizers to them."""
