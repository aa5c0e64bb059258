# Indoor instance segmentation.
# The probes and the headless service are explained in 40-triton-segment.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-instance
  namespace: pointserve
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: triton, app.kubernetes.io/component: instance}
  template:
    metadata:
      labels: {app.kubernetes.io/name: triton, app.kubernetes.io/component: instance}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8002"}
    spec:
      automountServiceAccountToken: false
      imagePullSecrets: [{name: pointserve-registry}]  # optional
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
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
          args: [--tasks=instances, --host=0.0.0.0, --metrics-port=8002]
          env:
            - {name: POINTSERVE_ENGINE, value: cuda}
            - {name: POINTSERVE_THREADS, value: "2"}
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: "2", memory: 6Gi}
            limits: {memory: 40Gi, nvidia.com/gpu: 1}
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 3
            failureThreshold: 200
          livenessProbe:
            exec:
              command: [pointserve, triton, --probe]
            periodSeconds: 20
            timeoutSeconds: 40
            failureThreshold: 2
          readinessProbe:
            tcpSocket: {port: grpc}
          lifecycle:
            preStop:
              sleep: {seconds: 35}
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
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: triton-instance
  namespace: pointserve
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: triton, app.kubernetes.io/component: instance}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: triton-instance
  namespace: pointserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: triton-instance}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: triton-instance
  namespace: pointserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: triton, app.kubernetes.io/component: instance}
