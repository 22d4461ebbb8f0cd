# A short run of the same network, which computes the gradients of several steps in one round.
name: fashion-cnn-speculative
seed: 0
model:
  python: model.py:build
  args: {width: 32}
data:
  train: {python: model.py:fashion, args: {split: train}}
  val: {python: model.py:fashion, args: {split: test}}
global_batch_size: 64
micro_batch_size: 64
steps: 300
optimizer: {type: adamw, lr: 1e-3}
strategy: {type: speculative}
