"""Augmentations transform a batch of images of shape N x height x width x channels, with values from 0 to 255."""
