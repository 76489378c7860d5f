"""Grids of training runs: reading them, running them, and reporting their scores."""
