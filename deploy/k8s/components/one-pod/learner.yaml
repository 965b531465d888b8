apiVersion: batch/v1
kind: Job
metadata: {name: learner}
spec:
  template:
    metadata:
      # The gateway's Service and policies go by this label and the port named grpc. The learner's go by the Job's name.
      labels: {app.kubernetes.io/component: gateway}
      annotations: {kubectl.kubernetes.io/default-container: service}
    spec:
      # Not every cluster lets a pod reach itself through its own Service.
      hostAliases: [{ip: 127.0.0.1, hostnames: [gateway]}]
      initContainers:
        - name: wait-for-postgres
          image: postgres:17
          command: [sh, -c, until pg_isready --host postgres --username rollmesh; do sleep 1; done]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 64Mi}
      containers:
        - name: service
          # The pod ends with the first service to end. Only a learner that has finished makes that a success.
          command:
            - bash
            - -c
            - |
              trap 'kill $!; wait $!; exit 143' TERM
              python -m rollmesh_cli.checks.gpus "${@:2}" || exit
              { rollmesh gateway "${@:2}" && false; } &
              rollmesh "$@" &
              wait -n
            - bash
          env:
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: rollmesh, key: postgres-password}}
          ports:
            - {name: grpc, containerPort: 7101}
            - {name: learner, containerPort: 7102}
          startupProbe: {grpc: {port: 7101}}
          readinessProbe: {grpc: {port: 7101}}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 14Gi}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        # Weights in transit, NCCL and Ray need more than a container's 64 MB.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 64Gi}}
