apiVersion: v1
kind: ServiceAccount
metadata:
  name: keelson-agent
  namespace: keelson-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelson-agent
rules:
- apiGroups: [keelson.dev]
  resources: [nodeagents]
  verbs: [list, watch]
- apiGroups: [keelson.dev]
  resources: [nodeagents/status]
  verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelson-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelson-agent}
subjects:
- {kind: ServiceAccount, name: keelson-agent, namespace: keelson-system}
---
# All agents share one account, but the API server puts the node's name into each pod's token.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-agent-own-node
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [keelson.dev]
      apiVersions: ["*"]
      resources: [nodeagents, nodeagents/status]
      operations: [CREATE, UPDATE, DELETE]
  matchConditions:
  - name: an-agent
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-agent'
  validations:
  - message: an agent may write only the status of its own node's NodeAgent, with a token bound to that node or a pod on it
    reason: Forbidden
    expression: >-
      request.?subResource.orValue('') == 'status' &&
      request.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-agent-own-node
spec:
  policyName: keelson-agent-own-node
  validationActions: [Deny]
