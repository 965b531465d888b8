# The scheduler needs no GPU, but the learner follows it to its node. NVIDIA's GPU Operator sets this label.
kind: Any
metadata: {name: any}
spec:
  template:
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
