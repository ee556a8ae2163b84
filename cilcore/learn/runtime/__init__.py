"""The execution environment of training: devices, execution slots, CUDA graphs and seeds."""
