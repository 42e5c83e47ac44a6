"""Accelerate configs for each kind of hardware, and a SLURM job."""
