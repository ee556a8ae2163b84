"""Losses compute the scalar training objective of one batch."""
