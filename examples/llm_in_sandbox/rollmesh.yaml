# For a cluster with no GPU: python deploy/k8s/up.py examples/llm_in_sandbox --publish 'kind load docker-image'
# That builds agent/Dockerfile and sets agent.image. A model this small shows the machinery, and may solve no task.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
agent:
  entry: agent:run
  env: {MAX_TURNS: 4}
  timeout: 600
grader:
  - {entry: "grader:correct"}
  - {entry: "grader:submitted", weight: 0.1}
data:
  train: data/mixed
  val: {arithmetic: data/arithmetic, tables: data/tables, logs: data/logs}
  hidden: [reward_model]
train: {steps: 10, tasks_per_step: 2, group_size: 4, learning_rate: 2.0e-5}
eval: {limit: 2}
inference: {max_tokens: 128}
runner: {kind: kubernetes, concurrency: 4}
