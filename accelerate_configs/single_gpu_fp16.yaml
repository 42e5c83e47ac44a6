# One GPU without bf16 (such as a V100 or T4): fp16 with loss scaling, compiled.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: fp16
dynamo_config:
  dynamo_backend: INDUCTOR
  dynamo_use_dynamic: false
