lamorel_args:
  log_level: info
  distributed_setup_args: {n_rl_processes: 1, n_llm_processes: 1}
  llm_args:
    model_path: google/flan-t5-small
    model_type: seq2seq
    pre_encode_inputs: true
    minibatch_size: 48
    parallelism: {use_gpu: false, model_parallelism_size: 1}
rl_script_args:
  path: examples/lamorel_ppo/main.py
  output_dir: .  # the run's folder, outputs/DATE/TIME
  loading_path:  # an earlier output_dir, to go on from
  seed: 1
  task: BabyAI-GoToRedBallNoDists-v0
  action_space: [turn_left, turn_right, go_forward]
  number_envs: 4
  epochs: 2
  steps_per_epoch: 32
  ppo_epochs: 2
  lora_r: 8
  lora_alpha: 16
  lr: 1e-4
  gamma: 0.99
  lam: 0.95
  clip_eps: 0.2
  entropy_coef: 0.01
  value_loss_coef: 0.5
  max_grad_norm: 0.5
