apiVersion: batch/v1
kind: Job
metadata:
  name: learner
  labels: {rollmesh.io/service: learner}
spec:
  # A new learner goes on from the last checkpoint.
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
      # Bad config or data, or a failed self-check: starting again would not help.
      - {action: FailJob, onExitCodes: {containerName: service, operator: In, values: [2, 3]}}
  template:
    metadata:
      labels: {app.kubernetes.io/component: learner}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 600
      containers:
        - name: service
          # On SIGTERM the learner saves and exits with 0, which the Job must not take for the end of training.
          command:
            - sh
            - -c
            - trap 'kill $!; wait; exit 143' TERM; rollmesh "$@" & wait $!
            - sh
          args: [learner, /project]
          ports: [{name: grpc, containerPort: 7102}]
          startupProbe: {grpc: {port: 7102}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 1800}
          readinessProbe: {grpc: {port: 7102}, periodSeconds: 10, timeoutSeconds: 30, failureThreshold: 6}
          livenessProbe: {grpc: {port: 7102}, periodSeconds: 30, timeoutSeconds: 30, failureThreshold: 10}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 8Gi}
---
apiVersion: v1
kind: Service
metadata: {name: learner}
spec:
  selector: {batch.kubernetes.io/job-name: learner}
  ports: [{name: grpc, port: 7102}]
