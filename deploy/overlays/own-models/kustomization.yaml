# Your registry, and your model directories from a volume claim named pointserve-models.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../k8s]
images:
  - {name: .*/pointserve-gateway, newName: registry.example/robots/pointserve-gateway, newTag: v1}
  - {name: .*/pointserve-triton, newName: registry.example/robots/pointserve-triton, newTag: v1}
patches:
  - target: {kind: Deployment, name: triton-.*}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --models=/models}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: models, mountPath: /models, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: models, persistentVolumeClaim: {claimName: pointserve-models, readOnly: true}}
  - target: {kind: Deployment, name: gateway}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --default=segment=my-model}
