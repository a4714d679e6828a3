# wandb sweep examples/wandb_sweep.yaml, and then the `wandb agent` command that it prints.
program: examples/train.py
method: bayes
metric: {name: val_loss, goal: minimize}
parameters:
  config: {value: configs/llama_muon.py}
  out: {value: runs/search}
  LEARNING_RATE: {min: 0.001, max: 0.03, distribution: log_uniform_values}
  model.depth: {values: [2, 4]}
