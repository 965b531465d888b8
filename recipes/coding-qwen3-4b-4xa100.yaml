# Qwen3-4B as mini-swe-agent on Harbor tasks, on four 80 GB A100s: all four sample, then all four learn.
# Put your own tasks below, and run `rollmesh audit` on this file first. docs/coding-agents.md has the steps.
project: ../examples/terminal
model: {name: Qwen/Qwen3-4B-Instruct-2507}
agent: {harness: mini-swe-agent, timeout: 1200}
verifier: {fresh: true}
data:
  train: {harbor: ../examples/terminal/train}
  val: {harbor: ../examples/terminal/held_out}
train: {steps: 200, tasks_per_step: 16, group_size: 8, learning_rate: 1.0e-6}
eval: {every: 20}
inference:
  engine: vllm
  context_length: 65536
  max_tokens: 4096
  vllm: {replicas: 4, colocate: true}
learner:
  backend: verl
  micro_batch_tokens: 16384
  verl: {workers: 4}
# Workspaces are held in the machine's memory.
runner: {concurrency: 64}
sandbox: {work_megabytes: 2048}
run: {dir: ../runs/coding-qwen3-4b-4xa100}
