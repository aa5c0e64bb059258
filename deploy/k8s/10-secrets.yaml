# Empty here. The gateway's init container generates each missing key, and applying this again preserves them.
apiVersion: v1
kind: Secret
metadata:
  name: pointserve
  namespace: pointserve
type: Opaque
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: secret-bootstrap
  namespace: pointserve
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: secret-bootstrap
  namespace: pointserve
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [pointserve]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: secret-bootstrap
  namespace: pointserve
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: secret-bootstrap
subjects:
  - kind: ServiceAccount
    name: secret-bootstrap
    namespace: pointserve
