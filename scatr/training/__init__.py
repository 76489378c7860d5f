"""Training: assignment, denoising, losses, the loop and its checkpoints."""
