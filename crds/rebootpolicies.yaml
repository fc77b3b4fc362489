# Generated from api/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rebootpolicies.keelson.dev
spec:
  group: keelson.dev
  names:
    categories:
    - keelson
    kind: RebootPolicy
    plural: rebootpolicies
    shortNames:
    - rbp
    singular: rebootpolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.mode
      name: Mode
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: integer
    - jsonPath: .status.needReboot
      name: Need Reboot
      type: integer
    - jsonPath: .status.inTurn
      name: In Turn
      type: integer
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Lets Keelson reboot the nodes that it selects, when their agents report the
          need.
        properties:
          spec:
            default: {}
            description: Which nodes may reboot, when, and how many at once.
            properties:
              after:
                description: >-
                  No node reboots or is upgraded while one of these policies has work left or is
                  halted, nor for a time after.
                items:
                  properties:
                    for:
                      default: 0s
                      description: How long to wait after its last turn.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 90s, 15m or 1h30m
                        rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                    policy:
                      description: The name of another RebootPolicy.
                      maxLength: 253
                      minLength: 1
                      type: string
                  required:
                  - policy
                  type: object
                maxItems: 16
                type: array
              allowControlPlaneOutage:
                default: false
                description: >-
                  Lets a control-plane node go although the others cannot keep quorum. Implied
                  when it is the only one.
                type: boolean
              blockingPods:
                description: A node is not even cordoned while an unfinished pod on it matches one of these.
                items:
                  description: >-
                    A label selector is a label query over a set of resources. The result of
                    matchLabels and matchExpressions are ANDed. An empty label selector matches all
                    objects. A null label selector matches no objects.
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
                maxItems: 32
                type: array
              canary:
                description: "The first nodes of a roll go alone, and the others wait. Absent: no node is special."
                properties:
                  nodes:
                    default: 1
                    description: How many nodes go first, one at a time.
                    format: int32
                    maximum: 100
                    minimum: 1
                    type: integer
                  soak:
                    default: 0s
                    description: How long the others wait after the last of them has succeeded.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                type: object
              drain:
                default:
                  loadBalancerDelay: 30s
                  mode: Auto
                  retryAfter: 1h
                  steering: Auto
                  surge: Auto
                  surgeTimeout: 3m
                  timeout: 15m
                  unmanagedPods: Evict
                description: How pods leave the node.
                properties:
                  force:
                    description: "Removes pods that a budget or a failed surge has kept for too long. Absent: never."
                    properties:
                      after:
                        description: From the pod's first refusal, over all attempts that time out.
                        maxLength: 32
                        type: string
                        x-kubernetes-validations:
                        - message: must be a duration such as 90s, 15m or 1h30m
                          rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                      namespaceSelector:
                        description: "The namespaces in which it may. Absent: all."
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
                    required:
                    - after
                    type: object
                  loadBalancerDelay:
                    default: 30s
                    description: >-
                      How long other controllers' load balancers get to drop the node, and to take it
                      back.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                  maxDeferral:
                    description: "How long pods with keelson.dev/do-not-disrupt or karpenter.sh/do-not-disrupt may put a turn off. Absent: not at all."
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                  mode:
                    default: Auto
                    description: "Evict, Skip, or Auto: evict unless the cluster has one node."
                    enum:
                    - Auto
                    - Evict
                    - Skip
                    type: string
                  retryAfter:
                    default: 1h
                    description: The wait before the next attempt. It doubles each time, up to 24h.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                  steering:
                    default: Auto
                    description: >-
                      Auto gives nodes that wait in a roll a soft taint, so that evicted pods prefer
                      nodes that are done.
                    enum:
                    - Auto
                    - Never
                    type: string
                  surge:
                    default: Auto
                    description: >-
                      Auto starts a Deployment's replacement first, where eviction would leave it no
                      ready pod or a budget refuses.
                    enum:
                    - Auto
                    - Never
                    type: string
                  surgeTimeout:
                    default: 3m
                    description: >-
                      How long a replacement has to become ready. If the scheduler refused it, the
                      pod is then evicted; otherwise the turn steps back.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                  timeout:
                    default: 15m
                    description: >-
                      After this long the turn is undone and other nodes go first. That is not a
                      failure.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                  unmanagedPods:
                    default: Evict
                    description: Evict pods that have no controller, or Block the turn until they are gone.
                    enum:
                    - Evict
                    - Block
                    type: string
                  waitForPods:
                    description: Pods that are not evicted, but finish under the cordon.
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
                type: object
              freezes:
                description: When no node may be drained or rebooted, whatever the windows say.
                items:
                  properties:
                    from:
                      description: When the freeze begins, in RFC 3339.
                      format: date-time
                      type: string
                    reason:
                      description: Shown to whoever asks why nothing reboots.
                      maxLength: 256
                      type: string
                    until:
                      description: When it ends, in RFC 3339.
                      format: date-time
                      type: string
                  required:
                  - from
                  - until
                  type: object
                maxItems: 256
                type: array
              gates:
                description: All must be open before each node starts. One that cannot be read is closed.
                items:
                  properties:
                    for:
                      default: 0s
                      description: How long it must have been open since the last turn ended.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 90s, 15m or 1h30m
                        rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                    name:
                      description: Shown when it is closed.
                      maxLength: 63
                      minLength: 1
                      type: string
                    prometheus:
                      description: Open while a query has no result.
                      properties:
                        authSecret:
                          description: >-
                            A Secret in the operator's namespace, with any of token, username, password,
                            ca.crt, tls.crt, tls.key and tenant.
                          maxLength: 253
                          minLength: 1
                          type: string
                        blockIf:
                          description: PromQL. Any result closes the gate.
                          maxLength: 4096
                          minLength: 1
                          type: string
                        url:
                          description: Where Prometheus is, without /api/v1/query.
                          maxLength: 512
                          minLength: 1
                          type: string
                      required:
                      - blockIf
                      - url
                      type: object
                    resource:
                      description: Open while objects are ready.
                      properties:
                        allowEmpty:
                          default: false
                          description: Open also when nothing matches.
                          type: boolean
                        apiVersion:
                          description: The objects' API version.
                          maxLength: 320
                          minLength: 1
                          type: string
                        kind:
                          description: The objects' kind.
                          maxLength: 63
                          minLength: 1
                          type: string
                        name:
                          description: The one object that must be ready.
                          maxLength: 253
                          minLength: 1
                          type: string
                        namespace:
                          description: "Absent: a cluster-scoped kind, or with a selector every namespace."
                          maxLength: 63
                          minLength: 1
                          type: string
                        ready:
                          description: "In CEL, with the object as `self`. Absent: Keelson's own readiness."
                          maxLength: 4096
                          minLength: 1
                          type: string
                        selector:
                          description: Every match must be ready.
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
                      required:
                      - apiVersion
                      - kind
                      type: object
                      x-kubernetes-validations:
                      - message: set one of name and selector
                        rule: has(self.name) != has(self.selector)
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set one of resource and prometheus
                    rule: has(self.resource) != has(self.prometheus)
                maxItems: 32
                type: array
              historyLimit:
                default: 3
                description: Finished NodeReboots kept per node.
                format: int32
                maximum: 100
                minimum: 0
                type: integer
              hooks:
                description: >-
                  Stages at which a turn waits for another controller's answer on the node, or
                  for a Job.
                items:
                  properties:
                    annotation:
                      description: The node annotation that another controller sets to "true".
                      maxLength: 317
                      minLength: 1
                      pattern: ^([a-z0-9.-]+/)?[A-Za-z0-9][-A-Za-z0-9_.]*$
                      type: string
                    failOn:
                      description: "A value of the annotation that ends the wait at once, as the timeout would. Absent: only \"true\" is an answer."
                      maxLength: 63
                      minLength: 1
                      pattern: ^[ !#-\[\]-~]+$
                      type: string
                    podTemplate:
                      description: "In place of an annotation: a PodTemplate in the namespace keelson-jobs, which must succeed as a Job on the node."
                      maxLength: 253
                      minLength: 1
                      type: string
                    stage:
                      description: The node is labelled keelson.dev/stage with this while the turn waits.
                      enum:
                      - BeforeDrain
                      - BeforeReboot
                      - AfterReboot
                      type: string
                    timeout:
                      default: 10m
                      description: Then the turn steps back, or after the reboot fails.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 90s, 15m or 1h30m
                        rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                  required:
                  - stage
                  type: object
                  x-kubernetes-validations:
                  - message: set one of annotation and podTemplate
                    rule: has(self.annotation) != has(self.podTemplate)
                maxItems: 32
                type: array
              interfaces:
                description: "Flatcar, ContainerLinux or both: keep and obey that update operator's labels and annotations on nodes."
                items:
                  enum:
                  - Flatcar
                  - ContainerLinux
                  type: string
                maxItems: 2
                type: array
              maxConcurrent:
                default: 1
                description: "Turns at once: a number, or a percentage of the governed nodes (rounded down, at least 1)."
                maxLength: 10
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a number of nodes, or a whole percentage such as 10%
                  rule: "type(self) == int ? self >= 0 : self.matches('^([0-9]+|(100|[0-9]{1,2})%)$')"
              maxFailures:
                default: 1
                description: After this many failed turns the policy halts until `keelson resume`.
                format: int32
                maximum: 1000
                minimum: 1
                type: integer
              maxUnavailable:
                default: 10%
                description: >-
                  Turns plus nodes that are down or cordoned for any reason. Rounded up, and
                  never below maxConcurrent.
                maxLength: 10
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: must be a number of nodes, or a whole percentage such as 10%
                  rule: "type(self) == int ? self >= 0 : self.matches('^([0-9]+|(100|[0-9]{1,2})%)$')"
              maxUptime:
                description: A node that has been up for this long needs a reboot.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 1h30m
                  rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
              mode:
                default: Reboot
                description: Reboot, or Observe to report the need and touch no node.
                enum:
                - Reboot
                - Observe
                type: string
              nodeSelector:
                description: "The nodes that this policy governs. Absent: every node."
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
              notice:
                description: The workloads on a node get an Event at least this long before its turn.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 1h30m
                  rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
              notifications:
                description: >-
                  Webhooks to tell when a turn starts, finishes or fails, and when the policy
                  halts.
                items:
                  properties:
                    events:
                      description: "Any of Started, Finished, Aborted, Failed and Halted. Absent: all."
                      items:
                        enum:
                        - Started
                        - Finished
                        - Aborted
                        - Failed
                        - Halted
                        type: string
                      maxItems: 5
                      minItems: 1
                      type: array
                    format:
                      default: JSON
                      description: JSON, or Slack for an incoming webhook.
                      enum:
                      - JSON
                      - Slack
                      type: string
                    secretKey:
                      default: url
                      description: >-
                        The key that holds the URL, in the Secret keelson-notify of the operator's
                        namespace.
                      maxLength: 253
                      minLength: 1
                      type: string
                  type: object
                maxItems: 8
                type: array
              priority:
                default: 0
                description: >-
                  Of the policies that select a node, the highest governs it. A tie holds the
                  node.
                format: int32
                type: integer
              rebootTimeout:
                default: 15m
                description: How long a node has, from the order, to show a new boot id.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 1h30m
                  rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
              recovery:
                default:
                  soak: 0s
                  timeout: 15m
                description: What must be back before the next node goes.
                properties:
                  namespaceSelector:
                    description: "The namespaces whose workloads must come back. Absent: all."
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
                  soak:
                    default: 0s
                    description: >-
                      How long to wait once they are back, before checking them again and freeing the
                      slot.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                  timeout:
                    default: 15m
                    description: >-
                      How long the node, its DaemonSets and the displaced workloads have to come back
                      after the boot.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration such as 90s, 15m or 1h30m
                      rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                type: object
              repair:
                description: "What to do about Node conditions that are faults. Absent: nothing."
                properties:
                  conditions:
                    description: >-
                      The Node conditions that are faults. Where several have lasted long enough, the
                      strongest action is taken.
                    items:
                      properties:
                        action:
                          description: >-
                            Drain, which lasts until the condition clears; Reboot; or PowerCycle, which
                            needs a NodePower.
                          enum:
                          - Reboot
                          - Drain
                          - PowerCycle
                          type: string
                        for:
                          default: 0s
                          description: How long it must have had that status.
                          maxLength: 32
                          type: string
                          x-kubernetes-validations:
                          - message: must be a duration such as 90s, 15m or 1h30m
                            rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                        status:
                          description: "The status that is a fault: \"True\", \"False\" or Unknown."
                          enum:
                          - "True"
                          - "False"
                          - Unknown
                          type: string
                        type:
                          description: The type of a Node condition.
                          maxLength: 316
                          minLength: 1
                          type: string
                      required:
                      - action
                      - status
                      - type
                      type: object
                    maxItems: 64
                    type: array
                  ignore:
                    default:
                    - window
                    description: "The parts of the policy's calendar that a repair passes over: window, freeze."
                    items:
                      enum:
                      - window
                      - freeze
                      - Window
                      - Freeze
                      type: string
                    maxItems: 8
                    type: array
                  maxAttempts:
                    default: 2
                    description: >-
                      Reboots and power cycles for one node in 24 hours. After those it stays
                      cordoned.
                    format: int32
                    maximum: 100
                    minimum: 1
                    type: integer
                  maxUnhealthy:
                    default: 20%
                    description: >-
                      While more nodes than this have a fault or are not Ready, none is repaired. A
                      percentage is rounded up.
                    maxLength: 10
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: must be a number of nodes, or a whole percentage such as 10%
                      rule: "type(self) == int ? self >= 0 : self.matches('^([0-9]+|(100|[0-9]{1,2})%)$')"
                type: object
              silences:
                description: What to silence in Alertmanager for as long as each turn lasts.
                items:
                  properties:
                    authSecret:
                      description: >-
                        A Secret in the operator's namespace, with any of token, username, password,
                        ca.crt, tls.crt, tls.key and tenant.
                      maxLength: 253
                      minLength: 1
                      type: string
                    matchers:
                      description: An alert is silenced if all of these match it.
                      items:
                        properties:
                          isEqual:
                            default: true
                            description: With false, the label must not match.
                            type: boolean
                          isRegex:
                            default: false
                            description: The value is a regular expression, which must match the whole label.
                            type: boolean
                          name:
                            description: The name of an alert's label.
                            maxLength: 128
                            minLength: 1
                            type: string
                          value:
                            description: Its value, in which $(NODE) stands for the node's name.
                            maxLength: 512
                            type: string
                        required:
                        - name
                        - value
                        type: object
                      maxItems: 16
                      minItems: 1
                      type: array
                    url:
                      description: Where Alertmanager is, without /api/v2.
                      maxLength: 512
                      minLength: 1
                      type: string
                  required:
                  - matchers
                  - url
                  type: object
                maxItems: 8
                type: array
              topologyKey:
                description: A node label. Turns run in one of its values at a time, across policies.
                maxLength: 317
                minLength: 1
                type: string
              windows:
                description: "When a node may be drained and rebooted. Absent: at any time."
                items:
                  properties:
                    days:
                      description: "The days on which the window opens; it may run past midnight. Absent: every day."
                      items:
                        description: In the order of the ISO week.
                        enum:
                        - Mon
                        - Tue
                        - Wed
                        - Thu
                        - Fri
                        - Sat
                        - Sun
                        type: string
                      maxItems: 7
                      minItems: 1
                      type: array
                    duration:
                      description: How long it stays open, in elapsed time. At most 168h.
                      maxLength: 32
                      type: string
                      x-kubernetes-validations:
                      - message: must be a duration such as 90s, 15m or 1h30m
                        rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
                    start:
                      description: The local time at which it opens, as "HH:MM".
                      pattern: ^([01]?[0-9]|2[0-3]):[0-5][0-9]$
                      type: string
                    timeZone:
                      default: UTC
                      description: An IANA zone such as Europe/Berlin.
                      maxLength: 64
                      type: string
                    weeks:
                      description: "The weeks of the month in which it opens: 1 is the 1st to the 7th, and -1 the last seven days. Absent: all."
                      items:
                        format: int32
                        maximum: 5
                        minimum: -1
                        type: integer
                      maxItems: 6
                      minItems: 1
                      type: array
                  required:
                  - duration
                  - start
                  type: object
                maxItems: 64
                type: array
            type: object
          status:
            description: What the policy governs and what holds it.
            properties:
              canaries:
                description: The canaries of each roll that is under way.
                items:
                  properties:
                    finishedAt:
                      description: When the last of those turns ended.
                      format: date-time
                      type: string
                    nodes:
                      description: The canaries whose turns have succeeded.
                      items:
                        type: string
                      type: array
                    since:
                      description: When the roll began.
                      format: date-time
                      type: string
                    upgrade:
                      description: "The status.upgrade.digest of the roll's NodeReboots. Empty: those that only reboot."
                      type: string
                  required:
                  - since
                  type: object
                type: array
              conditions:
                description: Ready, Stalled (the spec has a fault) and Halted.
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
              failures:
                description: Failed turns since the last `keelson resume`.
                format: int32
                type: integer
              gates:
                description: Each gate, as last read.
                items:
                  properties:
                    message:
                      description: Why it is closed.
                      type: string
                    name:
                      description: The gate's name.
                      type: string
                    open:
                      description: >-
                        Absent while it has not been read. Prometheus is asked only while a node waits
                        for it.
                      type: boolean
                  type: object
                type: array
              inTurn:
                description: Of those, the ones whose turn it is.
                format: int32
                type: integer
              lastTurnEndedAt:
                description: >-
                  When its latest reboot or upgrade ended. It is kept only while another policy
                  comes after this one.
                format: date-time
                type: string
              message:
                description: The state in words, with what a person can do.
                type: string
              needReboot:
                description: Of those, the ones that need a reboot.
                format: int32
                type: integer
              nextWindow:
                description: When windows and freezes next allow a turn. Absent while they do.
                format: date-time
                type: string
              nodes:
                description: Nodes that the policy governs.
                format: int32
                type: integer
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                type: integer
              state:
                description: >-
                  Idle, Rolling, Waiting, Blocked, Observing, or the reason that holds every
                  node, such as Halted.
                type: string
              unhealthy:
                description: "With repair: the nodes that have a fault or are not Ready, except in a turn of their own."
                format: int32
                type: integer
            type: object
        title: RebootPolicy
        type: object
    served: true
    storage: true
    subresources:
      status: {}
