"""Networks map images to features. The engine adds the classifier head."""
