# Segmentation has the one GPU, and the other services run on CPUs. An upgrade stops it first, to free the GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../k8s]
patches:
  - target: {kind: HorizontalPodAutoscaler, name: triton-segment}
    patch: |
      - {op: replace, path: /spec/minReplicas, value: 1}
      - {op: replace, path: /spec/maxReplicas, value: 1}
  - target: {kind: Deployment, name: triton-segment}
    patch: |
      - {op: replace, path: /spec/strategy/rollingUpdate/maxSurge, value: 0}
  - target: {kind: Deployment, name: "triton-(instance|partseg)"}
    patch: |
      - {op: remove, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu}
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests/memory, value: 4Gi}
      - op: replace
        path: /spec/template/spec/containers/0/env
        value:
          - {name: POINTSERVE_ENGINE, value: cpu}
          - {name: POINTSERVE_THREADS, value: "2"}
          - {name: NVIDIA_VISIBLE_DEVICES, value: void}
