model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
agent:
  harness: terminal
  env: {TERMINAL_MAX_TURNS: 1}
workspace:
  image: host          # the tasks need only a shell; without this key, their own image is pulled
data:
  train: {harbor: train}
  val: {held_out: {harbor: held_out}}
inference:
  max_tokens: 40
train:
  steps: 16
  tasks_per_step: 5
  group_size: 8
  learning_rate: 2.0e-5
run:
  dir: runs/terminal
