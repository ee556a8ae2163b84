"""The input pipeline: device-resident datasets, task sequences, preprocessing and image sets."""
