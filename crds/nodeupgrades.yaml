# Generated from api/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeupgrades.keelson.dev
spec:
  group: keelson.dev
  names:
    categories:
    - keelson
    kind: NodeUpgrade
    plural: nodeupgrades
    shortNames:
    - nup
    singular: nodeupgrade
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.nodes
      name: Nodes
      type: integer
    - jsonPath: .status.done
      name: Done
      type: integer
    - jsonPath: .status.inTurn
      name: In Turn
      type: integer
    - jsonPath: .status.waiting
      name: Waiting
      type: integer
    - jsonPath: .status.failed
      name: Failed
      type: integer
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Runs a Job on each drained node, in a turn under that node's RebootPolicy.
        properties:
          spec:
            description: What runs on which nodes, and what proves that it worked.
            properties:
              every:
                description: Without verify, each node runs again this long after its last run began.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 1h30m
                  rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
              nodeSelector:
                description: "The nodes to upgrade. Absent: every node."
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
              prepare:
                description: A Job before the cordon, such as a download. If it fails, the turn steps back.
                properties:
                  podTemplate:
                    description: The name of a PodTemplate in the namespace keelson-jobs.
                    maxLength: 253
                    minLength: 1
                    type: string
                  timeout:
                    default: 30m
                    description: How long the Job may take.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                required:
                - podTemplate
                type: object
              reboot:
                default: IfRequired
                description: "Whether the node reboots after that Job. IfRequired: if its agent then reports the need."
                enum:
                - IfRequired
                - Always
                - Never
                type: string
              revision:
                description: Without verify, each node runs once for each value of this.
                maxLength: 128
                type: string
              run:
                description: The Job on the drained node. Once it has started, the turn does not step back.
                properties:
                  podTemplate:
                    description: The name of a PodTemplate in the namespace keelson-jobs.
                    maxLength: 253
                    minLength: 1
                    type: string
                  timeout:
                    default: 30m
                    description: How long the Job may take.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                required:
                - podTemplate
                type: object
              suspend:
                default: false
                description: Starts no more Jobs. Turns whose run Job has started finish.
                type: boolean
              verify:
                description: >-
                  In CEL, with the Node as `self`. A node for which it is true is done, and it
                  must be true after the turn.
                maxLength: 4096
                minLength: 1
                type: string
            required:
            - run
            type: object
          status:
            description: >-
              How far the upgrade has come. Each selected node is counted as done, in its
              turn, waiting or failed.
            properties:
              conditions:
                description: Ready (every node is done), Reconciling and Stalled.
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
              done:
                description: Of those, the ones that need no run.
                format: int32
                type: integer
              failed:
                description: The ones whose last attempt failed.
                format: int32
                type: integer
              failures:
                description: The first 10 of those.
                items:
                  properties:
                    job:
                      description: The Job that failed, if one did.
                      properties:
                        exitCode:
                          description: That container's exit code.
                          format: int32
                          type: integer
                        name:
                          description: Its name, in the namespace keelson-jobs.
                          type: string
                        reason:
                          description: >-
                            Its container's reason, or else its pod's or its own, such as Error, OOMKilled
                            or DeadlineExceeded.
                          type: string
                      required:
                      - name
                      - reason
                      type: object
                    message:
                      description: The same in a sentence.
                      type: string
                    nodeName:
                      description: The node's name.
                      type: string
                    reason:
                      description: The status.reason of its NodeReboot.
                      type: string
                  required:
                  - message
                  - nodeName
                  - reason
                  type: object
                type: array
              inTurn:
                description: The ones whose turn it is.
                format: int32
                type: integer
              message:
                description: The state in words, with what a person can do.
                type: string
              nodes:
                description: Nodes that it selects.
                format: int32
                type: integer
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                type: integer
              state:
                description: Done, Rolling, Waiting, Failed, Suspended or Stalled.
                type: string
              waiting:
                description: The ones that wait for a turn.
                format: int32
                type: integer
            type: object
        required:
        - spec
        title: NodeUpgrade
        type: object
    served: true
    storage: true
    subresources:
      status: {}
