"""Plain PyTorch training loops that `cil bench` runs as child processes. No module imports them.

On a CPU they configure the memory allocator as the engine does, so that a ratio compares only the training code.
"""
