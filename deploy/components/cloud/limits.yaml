# RBAC can grant a patch only whole. This takes back all of it but the controller's finalizers and annotations.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-cloud-marks
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      # A write to a Service's status can change its metadata too.
      resources: [services, services/status, nodes]
      operations: [UPDATE]
    - apiGroups: [keelson.dev]
      apiVersions: ["*"]
      resources: [cloudproviders]
      operations: [UPDATE]
  matchConditions:
  - name: the-cloud-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-cloud'
  variables:
  - name: annotations
    expression: "[object, oldObject].map(o, o.metadata.?annotations.orValue({}))"
  - name: finalizers
    expression: >-
      [object, oldObject].map(o, o.metadata.?finalizers.orValue([])
        .filter(f, !f.startsWith('balancer.keelson.dev/') && f != 'keelson.dev/load-balancers'))
  validations:
  - message: the cloud controller may change only its own finalizers and annotations
    expression: >-
      object.spec == oldObject.spec &&
      variables.finalizers[0] == variables.finalizers[1] &&
      object.metadata.?labels.orValue({}) == oldObject.metadata.?labels.orValue({}) &&
      object.metadata.?ownerReferences.orValue([]) == oldObject.metadata.?ownerReferences.orValue([]) &&
      variables.annotations.all(a, variables.annotations.all(b,
        a.all(key, key.startsWith('balancer.keelson.dev/') || (key in b && a[key] == b[key]))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-cloud-marks
spec:
  policyName: keelson-cloud-marks
  validationActions: [Deny]
---
# kube-proxy sends an address in a Service's status to that Service's pods, so the status is limited too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: keelson-cloud-services
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [services, services/status]
      operations: [UPDATE]
  matchConditions:
  - name: the-cloud-controller
    expression: request.userInfo.username == 'system:serviceaccount:keelson-system:keelson-cloud'
  variables:
  # The API server allows a class only with type LoadBalancer.
  - name: hasClass
    expression: oldObject.spec.?loadBalancerClass.orValue('').startsWith('keelson.dev/')
  - name: finalizers
    expression: "[object, oldObject].map(o, o.metadata.?finalizers.orValue([]))"
  - name: conditions
    expression: "[object, oldObject].map(o, o.?status.?conditions.orValue([]))"
  validations:
  - message: the cloud controller may write the address only of a Service whose loadBalancerClass is keelson.dev/*
    expression: >-
      variables.hasClass ||
      object.?status.?loadBalancer.?ingress.orValue([]) == oldObject.?status.?loadBalancer.?ingress.orValue([])
  - message: the cloud controller may add a finalizer only to a Service whose loadBalancerClass is keelson.dev/*
    expression: variables.hasClass || variables.finalizers[0].all(f, f in variables.finalizers[1])
  # A Service that has lost the class keeps the finalizer, and the condition, until its load balancer is deleted.
  - message: the cloud controller may change only the condition LoadBalancerReady, and only on its own Services
    expression: >-
      variables.hasClass || variables.finalizers[1].exists(f, f.startsWith('balancer.keelson.dev/'))
      ? variables.conditions[0].filter(c, c.type != 'LoadBalancerReady') ==
        variables.conditions[1].filter(c, c.type != 'LoadBalancerReady')
      : variables.conditions[0] == variables.conditions[1]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: keelson-cloud-services
spec:
  policyName: keelson-cloud-services
  validationActions: [Deny]
