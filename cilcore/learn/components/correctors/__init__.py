"""Correctors replace the prediction rule after a task. They never modify the network."""
