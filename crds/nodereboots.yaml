# Generated from api/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodereboots.keelson.dev
spec:
  group: keelson.dev
  names:
    categories:
    - keelson
    kind: NodeReboot
    plural: nodereboots
    shortNames:
    - nrb
    singular: nodereboot
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.nodeName
      name: Node
      type: string
    - jsonPath: .spec.action
      name: Action
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.reason
      name: Reason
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
        description: "One node's turn: a request to drain or reboot it, and the record of what happened. Delete it to cancel."
        properties:
          spec:
            description: What is asked of which node.
            properties:
              action:
                default: Reboot
                description: Reboot, or Drain to empty the node and hold it until `keelson release`.
                enum:
                - Reboot
                - Drain
                type: string
                x-kubernetes-validations:
                - message: cannot be changed; make a new NodeReboot
                  rule: self == oldSelf
              ignore:
                description: "The parts of the policy's calendar to pass over: window, freeze."
                items:
                  enum:
                  - window
                  - freeze
                  - Window
                  - Freeze
                  type: string
                maxItems: 8
                type: array
              nodeName:
                description: The node's name.
                maxLength: 253
                minLength: 1
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: cannot be changed; make a new NodeReboot
                  rule: self == oldSelf
              reason:
                description: Why, in your words. It appears in the Events.
                maxLength: 512
                type: string
            required:
            - nodeName
            type: object
          status:
            description: How far the turn has come, and what it waits for.
            properties:
              blockedPods:
                description: Pods that cannot leave the node; the first 20.
                items:
                  properties:
                    budgets:
                      description: The PodDisruptionBudgets that refuse it.
                      items:
                        properties:
                          name:
                            description: The budget's name.
                            type: string
                          uid:
                            description: The budget's UID.
                            type: string
                        required:
                        - name
                        - uid
                        type: object
                      type: array
                    message:
                      description: Why it cannot leave.
                      type: string
                    name:
                      description: The pod's name.
                      type: string
                    namespace:
                      description: The pod's namespace.
                      type: string
                    since:
                      description: When it was first refused.
                      format: date-time
                      type: string
                    uid:
                      description: The pod's UID.
                      type: string
                  required:
                  - message
                  - name
                  - namespace
                  - since
                  - uid
                  type: object
                type: array
              finishedAt:
                description: When the turn succeeded or failed.
                format: date-time
                type: string
              message:
                description: The same in a sentence, with what a person can do.
                type: string
              nodeUID:
                description: The Node that was meant. A later Node of the same name is another machine.
                type: string
              phase:
                description: >-
                  Pending, Draining, Rebooting, Recovering, then Succeeded or Failed. A Drain
                  waits in Drained.
                enum:
                - Pending
                - Draining
                - Drained
                - Rebooting
                - Recovering
                - Succeeded
                - Failed
                type: string
              policy:
                description: The policy that governed the latest attempt.
                type: string
              reason:
                description: What the turn waits for or why it ended, in one word.
                type: string
              refusals:
                description: "With drain.force: since when a budget or a failed surge has kept each pod."
                items:
                  properties:
                    since:
                      description: Its first refusal.
                      properties:
                        lease:
                          description: The UID of the Lease that keeps the clock.
                          type: string
                        millis:
                          description: Milliseconds on it.
                          format: int64
                          type: integer
                      required:
                      - lease
                      - millis
                      type: object
                    uid:
                      description: The pod's UID.
                      type: string
                  required:
                  - since
                  - uid
                  type: object
                type: array
              retryAt:
                description: No new attempt starts before this time.
                format: date-time
                type: string
              setbacks:
                description: Attempts that timed out and were undone.
                format: int32
                type: integer
              startedAt:
                description: When the latest attempt began.
                format: date-time
                type: string
              turn:
                description: "The attempt under way: all that another operator needs to carry it on."
                properties:
                  bootID:
                    description: The boot that the order ends.
                    type: string
                  closedSince:
                    description: When the node was told to leave its load balancers.
                    properties:
                      lease:
                        description: The UID of the Lease that keeps the clock.
                        type: string
                      millis:
                        description: Milliseconds on it.
                        format: int64
                        type: integer
                    required:
                    - lease
                    - millis
                    type: object
                  daemons:
                    description: The DaemonSets that had a ready pod on the node.
                    items:
                      properties:
                        apiVersion:
                          description: The owner's API version.
                          type: string
                        kind:
                          description: The owner's kind.
                          type: string
                        minReadySeconds:
                          description: How long one of its pods must be ready to count.
                          format: uint32
                          minimum: 0
                          type: integer
                        name:
                          description: The owner's name.
                          type: string
                        namespace:
                          description: The owner's namespace.
                          type: string
                        ready:
                          description: Its ready pods before the drain.
                          format: int64
                          type: integer
                        uid:
                          description: The owner's UID.
                          type: string
                        wasReady:
                          description: It is of a kind that has no replica counts, and said Ready before the drain.
                          type: boolean
                      required:
                      - apiVersion
                      - kind
                      - name
                      - namespace
                      - ready
                      - uid
                      type: object
                    type: array
                  displaced:
                    description: The owners of the pods that leave, as they were before the first eviction.
                    items:
                      properties:
                        apiVersion:
                          description: The owner's API version.
                          type: string
                        kind:
                          description: The owner's kind.
                          type: string
                        minReadySeconds:
                          description: How long one of its pods must be ready to count.
                          format: uint32
                          minimum: 0
                          type: integer
                        name:
                          description: The owner's name.
                          type: string
                        namespace:
                          description: The owner's namespace.
                          type: string
                        ready:
                          description: Its ready pods before the drain.
                          format: int64
                          type: integer
                        uid:
                          description: The owner's UID.
                          type: string
                        wasReady:
                          description: It is of a kind that has no replica counts, and said Ready before the drain.
                          type: boolean
                      required:
                      - apiVersion
                      - kind
                      - name
                      - namespace
                      - ready
                      - uid
                      type: object
                    type: array
                  ending:
                    description: How the attempt ends, once its marks are undone.
                    properties:
                      keepsCordon:
                        description: The node failed its own checks, and stays cordoned until it is released.
                        type: boolean
                      message:
                        description: Becomes status.message.
                        type: string
                      outcome:
                        description: Only Failed counts toward maxFailures.
                        enum:
                        - Succeeded
                        - Failed
                        - Lost
                        - TimedOut
                        - Held
                        - Cancelled
                        type: string
                      reason:
                        description: Becomes status.reason.
                        type: string
                    required:
                    - message
                    - outcome
                    - reason
                    type: object
                  evictOnce:
                    description: >-
                      UIDs of the pods that were on the node when it was cordoned. These must go; a
                      later one may have to stay.
                    items:
                      type: string
                    type: array
                  hook:
                    description: The hooks that the turn waits for.
                    properties:
                      since:
                        description: When the wait began.
                        properties:
                          lease:
                            description: The UID of the Lease that keeps the clock.
                            type: string
                          millis:
                            description: Milliseconds on it.
                            format: int64
                            type: integer
                        required:
                        - lease
                        - millis
                        type: object
                      stage:
                        description: Whose hooks.
                        enum:
                        - BeforeDrain
                        - BeforeReboot
                        - AfterReboot
                        type: string
                    required:
                    - since
                    - stage
                    type: object
                  hooksPassed:
                    description: The stages whose hooks have answered.
                    items:
                      enum:
                      - BeforeDrain
                      - BeforeReboot
                      - AfterReboot
                      type: string
                    type: array
                  id:
                    description: Names this attempt in the ledger, on the NodeAgent and on the Node.
                    type: string
                  needSurvived:
                    description: One of them still asked after the reboot.
                    type: boolean
                  podsListed:
                    description: evictOnce is from a live list, made after the latest cordon.
                    type: boolean
                  reopenedSince:
                    description: When it was told to rejoin them.
                    properties:
                      lease:
                        description: The UID of the Lease that keeps the clock.
                        type: string
                      millis:
                        description: Milliseconds on it.
                        format: int64
                        type: integer
                    required:
                    - lease
                    - millis
                    type: object
                  returnedLate:
                    description: The turn has failed on rebootTimeout, and the node has booted since.
                    type: boolean
                  since:
                    description: When the running timeout began.
                    properties:
                      lease:
                        description: The UID of the Lease that keeps the clock.
                        type: string
                      millis:
                        description: Milliseconds on it.
                        format: int64
                        type: integer
                    required:
                    - lease
                    - millis
                    type: object
                  soakSince:
                    description: When the soak began.
                    properties:
                      lease:
                        description: The UID of the Lease that keeps the clock.
                        type: string
                      millis:
                        description: Milliseconds on it.
                        format: int64
                        type: integer
                    required:
                    - lease
                    - millis
                    type: object
                  stage:
                    description: The step within the phase.
                    enum:
                    - Starting
                    - Evicting
                    - Drained
                    - Ordered
                    - Booted
                    - Returning
                    - Soaking
                    type: string
                  staticPods:
                    description: The static pods that were ready on the node, as NAMESPACE/NAME.
                    items:
                      type: string
                    type: array
                  triggers:
                    description: The triggers that asked for the reboot, and must stop asking after it.
                    items:
                      type: string
                    type: array
                  unsurged:
                    description: UIDs of the Deployments whose pods are evicted without a replacement.
                    items:
                      type: string
                    type: array
                type: object
            type: object
        required:
        - spec
        title: NodeReboot
        type: object
    selectableFields:
    - jsonPath: .spec.nodeName
    served: true
    storage: true
    subresources:
      status: {}
