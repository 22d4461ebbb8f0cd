# mlctl run configs/fashion-cnn/job.yaml --workers 2 --output results/fashion-cnn
name: fashion-cnn
seed: 0
model:
  python: model.py:build
  args: {width: 32}
data:
  train: {python: model.py:fashion, args: {split: train}}
  val: {python: model.py:fashion, args: {split: test}}
global_batch_size: 128
micro_batch_size: 64
epochs: 5
optimizer: {type: adamw, lr: 3e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 100, final_lr: 1e-5}
validation: {every_epochs: 1}
