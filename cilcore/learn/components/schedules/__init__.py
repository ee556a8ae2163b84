"""Schedules return the factor by which the learning rate is multiplied in each epoch."""
