"""Extracts images, labels and splits from any supported layout and container.

`sources` opens the container and selects a converter. `converters`, `huggingface` and `layouts` convert a format to a
manifest, which `manifest` validates. Imports the rest of `data`, except `writing` and `decode`.
"""
