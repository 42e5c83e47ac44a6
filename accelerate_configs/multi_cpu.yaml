# Two connected processes on the CPU, in float32.
# Accelerate's MULTI_CPU starts only one process without MPI, so this uses the multi-GPU launcher and hides the GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: "-1,-1"
num_machines: 1
num_processes: 2
mixed_precision: "no"
