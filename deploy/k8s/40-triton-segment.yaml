apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-segment
  namespace: pointserve
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}  # so that an upgrade proceeds when no GPU is free
  selector:
    matchLabels: {app.kubernetes.io/name: triton, app.kubernetes.io/component: segment}
  template:
    metadata:
      labels: {app.kubernetes.io/name: triton, app.kubernetes.io/component: segment}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      automountServiceAccountToken: false
      imagePullSecrets: [{name: pointserve-registry}]  # optional
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60  # preStop's sleep, and then Triton's 20 s
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: triton
          image: localhost/pointserve-triton:dev
          command: [pointserve, triton]
          args: [--tasks=segment, --host=0.0.0.0, --metrics-port=8002]
          env:
            - {name: POINTSERVE_ENGINE, value: cuda}  # explicit, so that a node with no working GPU is an error
            - {name: POINTSERVE_THREADS, value: "2"}  # the CPU request; the default is every core of the node
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: "2", memory: 9Gi}
            limits: {memory: 68Gi, nvidia.com/gpu: 1}  # for the worst case: see docs/deployment.md
          # The port opens once every model has loaded and warmed up, which includes compiling its kernels.
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 3
            failureThreshold: 200
          # Triton's own probes pass with a dead Python stub, which it never restarts. This one runs a request.
          livenessProbe:
            exec:
              command: [pointserve, triton, --probe]
            periodSeconds: 20
            timeoutSeconds: 40
            failureThreshold: 2
          # The gateway probes each replica itself, and stops using one that fails.
          readinessProbe:
            tcpSocket: {port: grpc}
          lifecycle:
            preStop:
              sleep: {seconds: 35}  # until the gateways stop resolving this address: DNS caches it for 30 s
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 8Gi}
        - name: shared-memory  # grows to twice the largest request, for each process
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
# Headless: the gateway finds every replica by this name, and sends each request to the least busy.
apiVersion: v1
kind: Service
metadata:
  name: triton-segment
  namespace: pointserve
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: triton, app.kubernetes.io/component: segment}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
---
# CPU is the right signal: a scan takes longer to receive and prepare than the GPU takes to run it.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton-segment
  namespace: pointserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: triton-segment}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton-segment
  namespace: pointserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: triton, app.kubernetes.io/component: segment}
