"""The built-in components, in one package per role. They register through `parts`, as plug-ins do."""
