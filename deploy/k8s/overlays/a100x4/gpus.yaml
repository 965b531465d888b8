apiVersion: batch/v1
kind: Job
metadata: {name: learner}
spec:
  template:
    spec:
      containers:
        - name: service
          resources:
            # While vLLM samples, the learner's weights and optimiser wait in the host's memory.
            requests: {cpu: "16", memory: 192Gi}
            limits: {memory: 384Gi, nvidia.com/gpu: 4}
