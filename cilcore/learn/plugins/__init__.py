"""The component registry, plug-in loading, and the manifest that describes components to the planner."""
