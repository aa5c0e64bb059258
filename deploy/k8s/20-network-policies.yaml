apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-by-default
  namespace: pointserve
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway
  namespace: pointserve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gateway}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector: {}
      ports: [{port: 8080}, {port: 50051}, {port: 9090}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: triton}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: redis}
      ports: [{port: 8001}, {port: 6379}]
    - ports: [{port: 53, protocol: UDP}, {port: 53}]
    # The API server, for the init container. No selector can match it. 16443 is MicroK8s's port.
    - ports: [{port: 443}, {port: 6443}, {port: 8443}, {port: 16443}]
    # A trace collector.
    - to:
        - namespaceSelector: {}
      ports: [{port: 4317}]
---
# Triton has no authentication, so only the gateway may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: triton
  namespace: pointserve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: triton}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: gateway}
      ports: [{port: 8001}]
    - from:
        - namespaceSelector: {}
      ports: [{port: 8002}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
  namespace: pointserve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: gateway}
      ports: [{port: 6379}]
