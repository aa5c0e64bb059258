# A load balancer for vehicles outside the cluster. The gateway terminates TLS, with the secret named pointserve-tls.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../k8s, load-balancer.yaml]
patches:
  - target: {kind: Deployment, name: gateway}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-cert=/tls/tls.crt}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-key=/tls/tls.key}
      - {op: add, path: /spec/template/spec/containers/0/startupProbe/httpGet/scheme, value: HTTPS}
      - {op: add, path: /spec/template/spec/containers/0/livenessProbe/httpGet/scheme, value: HTTPS}
      - {op: add, path: /spec/template/spec/containers/0/readinessProbe/httpGet/scheme, value: HTTPS}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: tls, mountPath: /tls, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: tls, secret: {secretName: pointserve-tls}}
  - target: {kind: Service, name: gateway}
    patch: |
      - {op: replace, path: /spec/ports/0/appProtocol, value: https}
      - {op: remove, path: /spec/ports/1/appProtocol}
  - target: {kind: Service, name: gateway-grpc}
    patch: |
      - {op: remove, path: /spec/ports/0/appProtocol}
