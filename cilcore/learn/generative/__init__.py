"""The losses, optimizer and sampling of the GANs that generative replay uses."""
