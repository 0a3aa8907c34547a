# A Ray cluster for the KubeRay operator, 1.6 or later, with autoscaling GPU workers:
#
#     kubectl create secret generic skinray-ray --from-literal auth_token="$RAY_AUTH_TOKEN"
#     kubectl create secret generic skinray --from-env-file skinray.env   # AWS_*, SKINRAY_TOKEN, SKINRAY_PUSHGATEWAY
#     kubectl apply -f cluster/kuberay.yaml
#     kubectl port-forward service/skinray-head-svc 8265                  # `ray job submit` then works
#
# Set both `image` lines to what you built from deploy/Dockerfile.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: skinray
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
    secretName: skinray-ray
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 600
  headGroupSpec:
    serviceType: ClusterIP
    # The head runs drivers only.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray-head
            image: my-images/skinray:0.1.0
            envFrom: [{secretRef: {name: skinray}}]
            resources:
              requests: {cpu: "2", memory: 12Gi}
              limits: {cpu: "2", memory: 12Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: ray-worker
              image: my-images/skinray:0.1.0
              envFrom: [{secretRef: {name: skinray}}]
              resources:
                requests: {cpu: "14", memory: 48Gi, nvidia.com/gpu: 1}
                limits: {cpu: "14", memory: 48Gi, nvidia.com/gpu: 1}
---
# Only these may connect. Label the pods of Prometheus, and of whatever calls Serve, `skinray/client: "true"`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: skinray
spec:
  podSelector:
    matchLabels: {ray.io/cluster: skinray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: skinray}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {skinray/client: "true"}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
