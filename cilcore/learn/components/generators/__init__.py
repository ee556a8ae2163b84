"""Generators are the GANs from which generative replay samples images of old classes."""
