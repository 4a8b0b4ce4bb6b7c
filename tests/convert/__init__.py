"""Checkpoints that the real libraries write, and real models in each framework."""
