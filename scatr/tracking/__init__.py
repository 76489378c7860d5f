"""Trackers: the streaming model and the tracking-by-detection baselines."""
