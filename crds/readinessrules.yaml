# Generated from api/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: readinessrules.keelson.dev
spec:
  group: keelson.dev
  names:
    categories:
    - keelson
    kind: ReadinessRule
    plural: readinessrules
    shortNames:
    - rdr
    singular: readinessrule
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.group
      name: Group
      type: string
    - jsonPath: .spec.kind
      name: Kind
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Overrides how Keelson judges one kind, cluster-wide. Of two rules for a kind,
          the first by name wins.
        properties:
          spec:
            description: When objects of one kind count as ready, in CEL. The object is `self`.
            properties:
              failed:
                description: True when waiting is pointless. It is asked first.
                maxLength: 4096
                minLength: 1
                type: string
              group:
                default: ""
                description: "The API group, without a version. Absent: the core group."
                maxLength: 253
                pattern: ^[-a-z0-9.]*$
                type: string
              kind:
                description: The kind.
                maxLength: 63
                minLength: 1
                type: string
              ready:
                description: >-
                  True when the object is ready. A field that is not there yet means that it is
                  not.
                maxLength: 4096
                minLength: 1
                type: string
            required:
            - kind
            - ready
            type: object
        required:
        - spec
        title: ReadinessRule
        type: object
    served: true
    storage: true
