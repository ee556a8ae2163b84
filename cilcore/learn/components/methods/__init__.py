"""Methods with their own modules or cross-task state. Compositions of components are in spec/methods.yaml."""
