# The loss is the critic's. It nears 2 ln 2 = 1.386 as the critic loses the ability to tell real points from drawn ones.
model_dir: ../../runs/gan

run_config: {tf_random_seed: 7, num_cores: 1, save_checkpoints_steps: 500}

estimator:
  type: gan.py:GAN
  optimizer: {type: "torch.optim:Adam", lr: 2e-3, betas: [0.5, 0.9]}
  scheduler: {type: "torch.optim.lr_scheduler:CosineAnnealingLR", T_max: 3000}

train:
  input: {type: "gan.py:ring", repeat: true}
  max_steps: 3000

eval:
  input: {type: "gan.py:ring"}
