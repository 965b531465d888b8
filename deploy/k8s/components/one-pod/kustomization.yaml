# Runs the gateway in the learner's container. Kubernetes gives a GPU to one container only, and streamed weights
# need one IPC namespace, one /dev/shm and one /tmp.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: learner.yaml
  - patch: |
      $patch: delete
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: gateway}
