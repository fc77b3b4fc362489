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
    - jsonPath: .status.upgrade.name
      name: Upgrade
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: "One node's turn: a request to drain, upgrade, reboot or power-cycle it, and the record of what happened. Delete it to cancel."
        properties:
          spec:
            description: What is asked of which node.
            properties:
              action:
                default: Reboot
                description: >-
                  Reboot, which includes any NodeUpgrade that is due; Drain, which lasts until
                  `keelson release`; or PowerCycle.
                enum:
                - Reboot
                - Drain
                - PowerCycle
                type: string
                x-kubernetes-validations:
                - message: cannot be changed; make a new NodeReboot
                  rule: self == oldSelf
              fault:
                description: "For a repair: the Node condition that the operator asked for it over."
                properties:
                  status:
                    description: Its status.
                    enum:
                    - "True"
                    - "False"
                    - Unknown
                    type: string
                  type:
                    description: The type of the Node condition.
                    maxLength: 316
                    minLength: 1
                    type: string
                required:
                - status
                - type
                type: object
              freeSlot:
                description: "For a Drain: once the node is drained, it counts against maxUnavailable alone."
                type: boolean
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
              ignoreGates:
                description: The names of the policy's gates to pass over.
                items:
                  maxLength: 63
                  minLength: 1
                  type: string
                maxItems: 32
                type: array
              ignoreWaits:
                description: The policy's other waits to pass over.
                items:
                  description: A wait before a turn that a person's request may pass.
                  enum:
                  - after
                  - canary
                  - notice
                  - do-not-disrupt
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
              requestedBy:
                description: The user who asked. An admission policy refuses any name but the writer's own.
                maxLength: 1024
                type: string
            required:
            - nodeName
            type: object
          status:
            description: How far the turn has come, and what it waits for.
            properties:
              after:
                description: What it ran when its checks ended.
                properties:
                  containerRuntimeVersion:
                    description: The container runtime's name and version.
                    type: string
                  kernelVersion:
                    description: The kernel's release.
                    type: string
                  kubeletVersion:
                    description: The kubelet's version.
                    type: string
                  osImage:
                    description: The operating system's name and version.
                    type: string
                type: object
              announcedAt:
                description: When the node's workloads were told of the turn.
                format: date-time
                type: string
              before:
                description: What the node ran when the latest attempt began.
                properties:
                  containerRuntimeVersion:
                    description: The container runtime's name and version.
                    type: string
                  kernelVersion:
                    description: The kernel's release.
                    type: string
                  kubeletVersion:
                    description: The kubelet's version.
                    type: string
                  osImage:
                    description: The operating system's name and version.
                    type: string
                type: object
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
              conditions:
                description: >-
                  Ready (it has succeeded, or holds the node drained), Reconciling and Stalled
                  (it has failed).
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
              deferredSince:
                description: When a pod that is marked do-not-disrupt first put the turn off.
                format: date-time
                type: string
              failedJob:
                description: The Job that failed in the latest attempt. `keelson why` shows its log.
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
                  Pending, Draining, Upgrading, Rebooting, Recovering, then Succeeded or Failed.
                  A Drain waits in Drained.
                enum:
                - Pending
                - Draining
                - Drained
                - Upgrading
                - Rebooting
                - Recovering
                - Succeeded
                - Failed
                type: string
              phases:
                description: When each phase began; the last 16.
                items:
                  properties:
                    at:
                      description: When it began.
                      format: date-time
                      type: string
                    phase:
                      description: The phase that began.
                      enum:
                      - Pending
                      - Draining
                      - Drained
                      - Upgrading
                      - Rebooting
                      - Recovering
                      - Succeeded
                      - Failed
                      type: string
                  required:
                  - at
                  - phase
                  type: object
                type: array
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
                    description: The boot that the order ends, or in which an upgrade's Job is about to start.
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
                  isUndrained:
                    description: The node was not Ready, so it has a slot of its own and is not drained.
                    type: boolean
                  jobs:
                    description: The Jobs that the attempt has made, or is about to.
                    items:
                      properties:
                        hasSucceeded:
                          description: It has succeeded.
                          type: boolean
                        name:
                          description: Its name.
                          type: string
                        podTemplate:
                          description: The PodTemplate that it is made from.
                          type: string
                        since:
                          description: When that time began.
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
                        timeoutSeconds:
                          description: How long it may take.
                          format: uint64
                          minimum: 0
                          type: integer
                        uid:
                          description: >-
                            Its UID, which is stored before it starts. A Job that is gone by then may have
                            run.
                          type: string
                      type: object
                    type: array
                  needSurvived:
                    description: One of them still asked after the reboot.
                    type: boolean
                  podsListed:
                    description: evictOnce is from a live list, made after the latest cordon.
                    type: boolean
                  power:
                    description: A power cycle has been ordered.
                    properties:
                      isClaimed:
                        description: The NodePower has shown a claim on it.
                        type: boolean
                    type: object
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
                  upgrade:
                    description: The NodeUpgrade, as it was when the attempt began.
                    properties:
                      hasRun:
                        description: The run Job is over, and the turn goes on.
                        type: boolean
                      reboot:
                        description: Whether the node reboots after the run Job.
                        enum:
                        - IfRequired
                        - Always
                        - Never
                        type: string
                      startedInBoot:
                        description: >-
                          The boot in which the run Job was started. With this, the turn does not step
                          back.
                        type: string
                      verify:
                        description: What must be true of the Node afterwards.
                        type: string
                    type: object
                type: object
              upgrade:
                description: The NodeUpgrade of the latest attempt.
                properties:
                  digest:
                    description: >-
                      A digest of its UID, revision and verify. Each value is a roll with canaries of
                      its own.
                    type: string
                  name:
                    description: The NodeUpgrade's name.
                    type: string
                  revision:
                    description: Its revision when the attempt began.
                    type: string
                  uid:
                    description: Its UID.
                    type: string
                required:
                - digest
                - name
                - uid
                type: object
              wasPowerCycled:
                description: >-
                  Its machine was switched off and on, which a reboot that hangs can lead to as
                  well.
                type: boolean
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
