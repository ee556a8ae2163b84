"""Selectors rank one class's images. The highest-ranked images become its exemplars."""
