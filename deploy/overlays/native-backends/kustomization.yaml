# The networks run on Triton's own ONNX Runtime backend, with TensorRT. For its CUDA provider alone, use triton-onnx.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../k8s]
patches:
  - target: {kind: Deployment, name: "triton-(segment|instance|partseg)"}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/env/0/name, value: POINTSERVE_ENGINE}
      - {op: replace, path: /spec/template/spec/containers/0/env/0/value, value: triton-tensorrt}
      # 30 minutes, since a new pod builds its TensorRT engines.
      - {op: replace, path: /spec/template/spec/containers/0/startupProbe/failureThreshold, value: 600}
