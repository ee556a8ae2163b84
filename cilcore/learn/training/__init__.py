"""Execution of a job, task by task: the job runner, the training loop, checkpoints and evaluation."""
