# Qwen3-8B, trained in full, on four 80 GB A100s: all four sample, then all four learn.
# docs/gpus.md has the memory budget.
project: ../examples/calc_x
model:
  name: Qwen/Qwen3-8B
  chat_template_kwargs: {enable_thinking: false}
agent: {entry: agent:run, python: .venv/bin/python}
grader: {entry: grader:score}
data:
  train: ../examples/calc_x/data/train.parquet
  val: ../examples/calc_x/data/test.parquet
  hidden: [result]
train: {epochs: 2, tasks_per_step: 32, group_size: 8, learning_rate: 1.0e-6}
eval: {every: 32}
inference:
  engine: vllm
  context_length: 16384
  vllm: {replicas: 4, colocate: true}
learner:
  backend: verl
  micro_batch_tokens: 16384
  verl: {workers: 4}
runner: {concurrency: 256}
run: {dir: ../runs/qwen3-8b-4xa100}
