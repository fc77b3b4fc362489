# Generated from api/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: admissionsteps.keelson.dev
spec:
  group: keelson.dev
  names:
    categories:
    - keelson
    kind: AdmissionStep
    plural: admissionsteps
    shortNames:
    - ads
    singular: admissionstep
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.position
      name: Position
      type: integer
    - jsonPath: .spec.failurePolicy
      name: Policy
      type: string
    - jsonPath: .status.conditions[?(@.type=="Active")].status
      name: Active
      type: string
    - jsonPath: .status.conditions[?(@.type=="Active")].message
      name: Message
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A webhook or an initializer, run in a declared order. Whoever can create one
          can read and change all that it matches.
        properties:
          spec:
            description: What to run, on what, and where in the order.
            properties:
              after:
                description: Steps that run before this one, if they exist.
                items:
                  maxLength: 253
                  type: string
                maxItems: 64
                type: array
              before:
                description: Steps that run after this one, if they exist.
                items:
                  maxLength: 253
                  type: string
                maxItems: 64
                type: array
              failurePolicy:
                description: "When the step cannot be run: Ignore passes over it, and Fail refuses the request or deletes the held object."
                enum:
                - Ignore
                - Fail
                type: string
              initializer:
                description: Holds new Pods or Jobs until a controller of this name has done its work.
                type: object
              matchConditions:
                description: CEL on object, oldObject and request. The step runs only if all are true.
                items:
                  properties:
                    expression:
                      description: Standard CEL, without authorizer and Kubernetes' own functions.
                      maxLength: 4000
                      minLength: 1
                      type: string
                    name:
                      description: What messages call it.
                      maxLength: 317
                      minLength: 1
                      type: string
                  required:
                  - expression
                  - name
                  type: object
                maxItems: 64
                type: array
              namespaceSelector:
                description: "By the labels of the object's namespace. Absent: all."
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              objectSelector:
                description: "By the object's labels, as earlier steps have left them. Absent: all."
                properties:
                  matchExpressions:
                    description: >-
                      matchExpressions is a list of label selector requirements. The requirements are
                      ANDed.
                    items:
                      description: >-
                        A label selector requirement is a selector that contains values, a key, and an
                        operator that relates the key and values.
                      properties:
                        key:
                          description: key is the label key that the selector applies to.
                          type: string
                        operator:
                          description: >-
                            operator represents a key's relationship to a set of values. Valid operators
                            are In, NotIn, Exists and DoesNotExist.
                          type: string
                        values:
                          description: >-
                            values is an array of string values. If the operator is In or NotIn, the values
                            array must be non-empty. If the operator is Exists or DoesNotExist, the values
                            array must be empty. This array is replaced during a strategic merge patch.
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: >-
                      matchLabels is a map of {key,value} pairs. A single {key,value} in the
                      matchLabels map is equivalent to an element of matchExpressions, whose key field is
                      "key", the operator is "In", and the values array contains only "value". The
                      requirements are ANDed.
                    type: object
                type: object
              reinvocationPolicy:
                description: "IfNeeded calls a webhook once more if a later step changes the object. Absent: Never."
                enum:
                - Never
                - IfNeeded
                - null
                type: string
              rules:
                description: >-
                  The requests that it is for, as in a webhook configuration. Only operations may
                  have a wildcard.
                items:
                  properties:
                    apiGroups:
                      description: "\"\" is the core group."
                      items:
                        maxLength: 253
                        pattern: ^[-a-z0-9.*]*$
                        type: string
                      maxItems: 16
                      minItems: 1
                      type: array
                    apiVersions:
                      description: Objects are not converted between steps, so list every version that is in use.
                      items:
                        maxLength: 63
                        pattern: ^[-a-z0-9*]+$
                        type: string
                      maxItems: 16
                      minItems: 1
                      type: array
                    operations:
                      description: CREATE, UPDATE, DELETE, CONNECT, or "*" for all four.
                      items:
                        enum:
                        - CREATE
                        - UPDATE
                        - DELETE
                        - CONNECT
                        - "*"
                        type: string
                      maxItems: 4
                      minItems: 1
                      type: array
                    resources:
                      description: Plurals, such as pods or pods/exec.
                      items:
                        maxLength: 127
                        pattern: ^[-a-z0-9*]+(/[-a-z0-9*]+)?$
                        type: string
                      maxItems: 64
                      minItems: 1
                      type: array
                    scope:
                      description: Cluster, Namespaced or, by default, "*" for both.
                      pattern: ^(Cluster|Namespaced|[*])$
                      type: string
                  required:
                  - apiGroups
                  - apiVersions
                  - operations
                  - resources
                  type: object
                  x-kubernetes-validations:
                  - message: >-
                      wildcards are refused, since a step that hangs would stall everything that it
                      matches; list what it is for
                    rule: "!self.apiGroups.exists(x, x.contains('*')) && !self.apiVersions.exists(x, x.contains('*')) && !self.resources.exists(x, x.contains('*'))"
                maxItems: 32
                minItems: 1
                type: array
              timeout:
                description: "Absent: 5s for a webhook, which may have at most 29s, and 30s for an initializer."
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 1h30m
                  rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
              webhook:
                description: A server that speaks AdmissionReview v1.
                properties:
                  caBundle:
                    description: "The authorities to trust, as base64 of PEM. Absent: the system's."
                    maxLength: 262144
                    type: string
                  caBundleFrom:
                    description: "In place of caBundle: where the authorities are kept, as PEM. The controller needs list and watch on that object."
                    properties:
                      configMap:
                        description: A key of a ConfigMap.
                        properties:
                          key:
                            description: Such as ca.crt.
                            maxLength: 253
                            pattern: ^[-._a-zA-Z0-9]+$
                            type: string
                          name:
                            description: The object's name.
                            maxLength: 253
                            pattern: ^[a-z0-9][-a-z0-9.]*$
                            type: string
                          namespace:
                            description: The object's namespace.
                            maxLength: 63
                            pattern: ^[a-z0-9][-a-z0-9]*$
                            type: string
                        required:
                        - key
                        - name
                        - namespace
                        type: object
                      secret:
                        description: A key of a Secret.
                        properties:
                          key:
                            description: Such as ca.crt.
                            maxLength: 253
                            pattern: ^[-._a-zA-Z0-9]+$
                            type: string
                          name:
                            description: The object's name.
                            maxLength: 253
                            pattern: ^[a-z0-9][-a-z0-9.]*$
                            type: string
                          namespace:
                            description: The object's namespace.
                            maxLength: 63
                            pattern: ^[a-z0-9][-a-z0-9]*$
                            type: string
                        required:
                        - key
                        - name
                        - namespace
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - message: set one of secret and configMap
                      rule: has(self.secret) != has(self.configMap)
                  service:
                    description: Its certificate must name NAME.NAMESPACE.svc.
                    properties:
                      name:
                        description: The Service's name.
                        maxLength: 63
                        minLength: 1
                        type: string
                      namespace:
                        description: The Service's namespace.
                        maxLength: 63
                        minLength: 1
                        type: string
                      path:
                        description: The URL's path.
                        maxLength: 1024
                        pattern: ^(/[-A-Za-z0-9._~/]*)?$
                        type: string
                      port:
                        description: "Absent: the Service's only port, or else 443."
                        format: int32
                        maximum: 65535
                        minimum: 1
                        type: integer
                    required:
                    - name
                    - namespace
                    type: object
                  url:
                    description: An https URL with no query.
                    maxLength: 2048
                    minLength: 1
                    type: string
                type: object
                x-kubernetes-validations:
                - message: set one of service and url
                  rule: has(self.service) != has(self.url)
                - message: set at most one of caBundle and caBundleFrom
                  rule: "!has(self.caBundle) || !has(self.caBundleFrom)"
            required:
            - failurePolicy
            - rules
            type: object
            x-kubernetes-validations:
            - message: set one of webhook and initializer
              rule: has(self.webhook) != has(self.initializer)
          status:
            description: Where the step stands, and whether it is in force.
            properties:
              conditions:
                description: "Active: every request from now on meets this generation of the step."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                type: integer
              position:
                description: From 1, among all steps. Absent for a member of a cycle.
                format: int32
                type: integer
              problems:
                description: What keeps it from running, and names in before and after that no step has.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        title: AdmissionStep
        type: object
    served: true
    storage: true
    subresources:
      status: {}
