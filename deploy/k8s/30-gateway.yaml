apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  namespace: pointserve
spec:
  # No replica count: the autoscaler owns it, and an upgrade must not reset it.
  minReadySeconds: 35  # so that DNS, which caches for 30 s, lists a new pod before an old one terminates
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      serviceAccountName: secret-bootstrap
      automountServiceAccountToken: false  # only the init container gets the token
      imagePullSecrets: [{name: pointserve-registry}]  # optional
      enableServiceLinks: false  # their variables could collide with POINTSERVE_* settings
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gateway}
      initContainers:
        - name: secret-bootstrap
          image: localhost/pointserve-gateway:dev
          command: [python, -m, pointserve_gateway.bootstrap]
          args: [/var/run/secrets/bootstrap, pointserve, api-key, read-key, redis-password]
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: bootstrap, mountPath: /var/run/secrets/bootstrap, readOnly: true}
      containers:
        - name: gateway
          image: localhost/pointserve-gateway:dev
          command: [pointserve, serve]
          args:
            - --host=0.0.0.0
            - --metrics-port=9090
            - --triton=segment=triton-segment:8001
            - --triton=instances=triton-instance:8001
            - --triton=classify=triton-partseg:8001
            - --triton=parts=triton-partseg:8001
            - --triton=locate=triton-placerec:8001
          env:
            - name: POINTSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: pointserve, key: api-key}
            - name: POINTSERVE_READ_KEY
              valueFrom:
                secretKeyRef: {name: pointserve, key: read-key}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: pointserve, key: redis-password}
            - {name: POINTSERVE_REDIS, value: "redis://:$(REDIS_PASSWORD)@redis:6379"}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 16Gi}  # for the worst case: see docs/deployment.md
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 180  # each new pod compiles its kernels
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:  # ready while any task is, so that one failed Triton does not disable the others
            httpGet: {path: "/readyz?any=true", port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            preStop:
              sleep: {seconds: 5}  # until the Services remove this endpoint
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
        - name: bootstrap
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 600}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
  namespace: pointserve
spec:
  selector: {app.kubernetes.io/name: gateway}
  ports:
    - {name: http, port: 8080, targetPort: http, appProtocol: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# A cluster IP pins a gRPC connection to one pod. This name resolves to every pod, for client-side round robin.
apiVersion: v1
kind: Service
metadata:
  name: gateway-grpc
  namespace: pointserve
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: gateway}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gateway
  namespace: pointserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gateway}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
  namespace: pointserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: gateway}
