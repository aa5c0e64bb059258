# Deleting the namespace would delete Redis's volume claim, and so the maps. This policy denies that, so
# `kubectl delete -f deploy/k8s` removes everything else. The finalizers keep the policy in force after that command.
# docs/deployment.md shows how to delete the maps too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: pointserve-keep-namespace
  finalizers: [pointserve/keep-maps]
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [namespaces], resourceNames: [pointserve], operations: [DELETE]}
  validations:
    - expression: "false"
      reason: Forbidden
      message: the namespace is kept because its volume claim holds the maps; see Uninstalling in docs/deployment.md
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: pointserve-keep-namespace
  finalizers: [pointserve/keep-maps]
spec:
  policyName: pointserve-keep-namespace
  validationActions: [Deny]
