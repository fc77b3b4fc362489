# Generated from api/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cloudproviders.keelson.dev
spec:
  group: keelson.dev
  names:
    categories:
    - keelson
    kind: CloudProvider
    plural: cloudproviders
    singular: cloudprovider
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.services
      name: Services
      type: integer
    - jsonPath: .status.waiting
      name: Waiting
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "Gives a load balancer to every Service with loadBalancerClass: keelson.dev/<name>."
        properties:
          spec:
            description: Which cloud, and which nodes take the traffic.
            properties:
              azure:
                description: Microsoft Azure.
                properties:
                  authorityHost:
                    description: "Where to sign in. Absent: that of the cloud which azure.json names. Plain http is for loopback only."
                    maxLength: 512
                    type: string
                  configSecret:
                    description: >-
                      A Secret in the controller's namespace, whose key azure.json is as the stock
                      Azure provider reads it.
                    maxLength: 253
                    minLength: 1
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  managedIdentityEndpoint:
                    description: "Used only with useManagedIdentityExtension. Absent: Azure's instance metadata service."
                    maxLength: 512
                    type: string
                  resourceManagerEndpoint:
                    description: "Absent: that of the cloud which azure.json names. Plain http is for loopback only."
                    maxLength: 512
                    type: string
                required:
                - configSecret
                type: object
              nodeSelector:
                description: "The nodes that take traffic. Absent: every node."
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
              resyncInterval:
                default: 5m
                description: >-
                  How often the cloud is read while nothing changes, to repair drift and sweep
                  orphans. At least 1s.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 1h30m
                  rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
            required:
            - azure
            type: object
          status:
            description: Whether the cloud can be used, and for whom.
            properties:
              conditions:
                description: "Ready: the cloud accepts the configuration and the credentials. QuotaExceeded: a limit holds up a Service."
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
              places:
                description: >-
                  Where in the cloud it may have made something. Written before the first write
                  there, so that nothing leaks.
                items:
                  type: string
                type: array
              services:
                description: How many Services it serves.
                format: uint32
                minimum: 0
                type: integer
              waiting:
                description: How many of them are not yet as they ask.
                format: uint32
                minimum: 0
                type: integer
            type: object
        required:
        - spec
        title: CloudProvider
        type: object
    served: true
    storage: true
    subresources:
      status: {}
