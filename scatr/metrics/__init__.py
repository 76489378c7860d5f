"""Submissions, and the official nuScenes scores for them. Nothing here imports torch or the devkit."""

from scatr.metrics.files import read_submission, write_submission
from scatr.metrics.submission import Submission

__all__ = ["Submission", "read_submission", "write_submission"]
