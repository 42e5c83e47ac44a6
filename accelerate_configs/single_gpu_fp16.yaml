# One GPU without bf16 (such as a T4, or a V100 with a torch built for CUDA 12): fp16 with loss scaling, compiled.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: fp16
dynamo_config:
  dynamo_backend: INDUCTOR
  dynamo_use_dynamic: false
