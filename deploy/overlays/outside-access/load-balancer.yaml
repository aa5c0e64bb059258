apiVersion: v1
kind: Service
metadata:
  name: gateway-outside
  namespace: pointserve
spec:
  type: LoadBalancer
  selector: {app.kubernetes.io/name: gateway}
  ports:
    - {name: https, port: 443, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway-outside
  namespace: pointserve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: gateway}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}, {port: 50051}]
