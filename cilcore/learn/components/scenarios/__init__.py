"""Scenarios select the training and evaluation images of each task."""
