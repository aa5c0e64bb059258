# Classifies one survey in shards. See "Survey jobs" in docs/deployment.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: survey
  namespace: pointserve
spec:
  completionMode: Indexed
  completions: 4  # the N of --shard
  parallelism: 4
  backoffLimit: 12
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {app.kubernetes.io/name: survey}
    spec:
      restartPolicy: OnFailure  # the pod keeps its volume, so the new container resumes from the finished tiles
      automountServiceAccountToken: false
      imagePullSecrets: [{name: pointserve-registry}]  # optional
      enableServiceLinks: false  # their variables could collide with POINTSERVE_* settings
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: segment
          image: localhost/pointserve-gateway:dev
          command: [pointserve, segment]
          args:
            - s3://BUCKET/tiles
            - --output=s3://BUCKET/classified
            - --format=laz
            - --shard=$(JOB_COMPLETION_INDEX)/4
            # - --server=gateway-grpc:50051
          envFrom:
            - secretRef: {name: survey-s3}
          env:
            - {name: POINTSERVE_THREADS, value: "4"}  # the CPU request
            # - name: POINTSERVE_API_KEY
            #   valueFrom:
            #     secretKeyRef: {name: pointserve, key: api-key}
          resources:
            requests: {cpu: "4", memory: 2Gi, ephemeral-storage: 20Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}  # the image's HOME, with the scratch files
      volumes:
        - name: tmp
          emptyDir: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: survey
  namespace: pointserve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: survey}
  policyTypes: [Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53}]
    # S3. Add your server's port if it has another.
    - ports: [{port: 443}, {port: 9000}]
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: gateway}
      ports: [{port: 50051}]
