# For four 80 GB A100s: python deploy/k8s/up.py examples/llm_in_sandbox/a100x4.yaml --overlay a100x4
# The overlay chooses vLLM and verl, which take turns on all four GPUs.
model: {name: Qwen/Qwen3-4B-Instruct-2507}
agent:
  entry: agent:run
  env: {MAX_TURNS: 20}
  timeout: 1200
grader:
  - {entry: "grader:correct"}
  - {entry: "grader:submitted", weight: 0.1}
data:
  train: data/mixed
  val: {arithmetic: data/arithmetic, tables: data/tables, logs: data/logs}
  hidden: [reward_model]
train: {epochs: 15, tasks_per_step: 8, group_size: 8, learning_rate: 1.0e-6}
eval: {every: 12}
inference: {max_tokens: 2048, context_length: 16384}
runner:
  kind: kubernetes
  concurrency: 32
  kubernetes:
    resources:
      requests: {cpu: 1, memory: 2Gi}
      limits: {cpu: 4, memory: 8Gi, ephemeral-storage: 8Gi}
