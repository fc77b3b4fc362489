# Generated from api/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodepowers.keelson.dev
spec:
  group: keelson.dev
  names:
    categories:
    - keelson
    kind: NodePower
    plural: nodepowers
    singular: nodepower
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.powerState
      name: Power
      type: string
    - jsonPath: .status.cycle.stage
      name: Cycle
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Lets Keelson switch off and on the machine of the Node that has the same name.
        properties:
          spec:
            description: How to reach the machine's management controller.
            properties:
              redfish:
                description: A controller that speaks Redfish.
                properties:
                  caBundle:
                    description: "The authorities to trust, in PEM or its base64. Absent: the system's."
                    maxLength: 65536
                    type: string
                  certificateSha256:
                    description: "In place of caBundle: the SHA-256 of the one certificate to trust, in hex, with or without colons."
                    maxLength: 128
                    type: string
                  credentialsSecret:
                    description: A Secret in the namespace keelson-power, with username and password.
                    maxLength: 253
                    minLength: 1
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  system:
                    description: "The system's id, or its path. Absent: the one that has the Node's UUID."
                    maxLength: 512
                    minLength: 1
                    type: string
                  url:
                    description: Its scheme, host and port, with no path. Plain http is for loopback only.
                    maxLength: 512
                    minLength: 1
                    type: string
                required:
                - credentialsSecret
                - url
                type: object
            required:
            - redfish
            type: object
          status:
            description: What the machine's controller says. Only the power controller may write it.
            properties:
              conditions:
                description: >-
                  Ready (the controller answers, and its UUID is the Node's) and Stalled (a cycle
                  needs a person).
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
              cycle:
                description: The latest order that the power controller took on.
                properties:
                  bootID:
                    description: The last boot before the machine is switched on.
                    type: string
                  message:
                    description: What it waits for, or why it ended.
                    type: string
                  nodeUID:
                    description: The Node that was meant.
                    type: string
                  since:
                    description: When that stage began.
                    format: date-time
                    type: string
                  stage:
                    description: >-
                      PoweringOff, Off, Detaching, PoweringOn, On, Booted, then Done. It may also end
                      as Refused, Failed or Abandoned.
                    enum:
                    - PoweringOff
                    - "Off"
                    - Detaching
                    - PoweringOn
                    - "On"
                    - Booted
                    - Done
                    - Refused
                    - Failed
                    - Abandoned
                    type: string
                  systemUUID:
                    description: The machine that was matched to it.
                    type: string
                  turn:
                    description: The turn whose order this is.
                    type: string
                required:
                - bootID
                - message
                - nodeUID
                - since
                - stage
                - systemUUID
                - turn
                type: object
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                type: integer
              powerState:
                description: On, Off, or Changing for any other state. Absent while it cannot be read.
                enum:
                - "On"
                - "Off"
                - Changing
                - null
                type: string
            type: object
        required:
        - spec
        title: NodePower
        type: object
    served: true
    storage: true
    subresources:
      status: {}
