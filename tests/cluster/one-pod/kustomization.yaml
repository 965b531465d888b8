# The pod of the a100x4 overlay, with no GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../../deploy/k8s/overlays/cpu]
components: [../../../deploy/k8s/components/one-pod]
