# Headless, so that Prometheus finds each pod by DNS and needs no access to the Kubernetes API.
apiVersion: v1
kind: Service
metadata: {name: scheduler-metrics}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/part-of: rollmesh, app.kubernetes.io/component: scheduler}
  ports: [{name: metrics, port: 7110}]
---
apiVersion: v1
kind: Service
metadata: {name: gateway-metrics}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/part-of: rollmesh, app.kubernetes.io/component: gateway}
  ports: [{name: metrics, port: 7111}]
---
apiVersion: v1
kind: Service
metadata: {name: learner-metrics}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/part-of: rollmesh, batch.kubernetes.io/job-name: learner}
  ports: [{name: metrics, port: 7112}]
---
apiVersion: v1
kind: Service
metadata: {name: runner-metrics}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/part-of: rollmesh, app.kubernetes.io/component: runner}
  ports: [{name: metrics, port: 7113}]
