# A cluster with no GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../k8s]
patches:
  - target: {kind: Deployment, name: "triton-(segment|instance|partseg)"}
    patch: |
      - {op: remove, path: /spec/template/spec/tolerations}
      - {op: remove, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu}
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests/memory, value: 1536Mi}
      - op: replace
        path: /spec/template/spec/containers/0/env
        value:
          - {name: POINTSERVE_ENGINE, value: cpu}
          - {name: POINTSERVE_THREADS, value: "2"}
          - {name: NVIDIA_VISIBLE_DEVICES, value: void}
  - target: {kind: Deployment, name: triton-partseg}
    patch: |
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests/memory, value: 4Gi}
