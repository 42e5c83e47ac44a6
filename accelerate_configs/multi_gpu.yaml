# The GPUs of one machine, bf16, compiled. For another number of them, give the launcher --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 4
mixed_precision: bf16
dynamo_config:
  dynamo_backend: INDUCTOR
  dynamo_use_dynamic: false
