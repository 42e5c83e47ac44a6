# Several machines, bf16, compiled. num_processes counts the GPUs of all machines.
# On each machine, give the launcher --machine_rank and --main_process_ip, the address of machine 0.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 2
num_processes: 8
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
dynamo_config:
  dynamo_backend: INDUCTOR
  dynamo_use_dynamic: false
