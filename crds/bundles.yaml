# Generated from api/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: bundles.keelson.dev
spec:
  group: keelson.dev
  names:
    categories:
    - keelson
    kind: Bundle
    plural: bundles
    shortNames:
    - bdl
    singular: bundle
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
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
        description: >-
          Applies any manifests with the rights of a service account in this namespace,
          and keeps them so.
        properties:
          spec:
            description: What to apply, as whom, and how to keep it.
            properties:
              deletionPolicy:
                default: Orphan
                description: Orphan the objects when the Bundle is deleted, or Delete them.
                enum:
                - Orphan
                - Delete
                type: string
              dependsOn:
                description: >-
                  Bundles in this namespace that must be Ready before a change to this one is
                  applied.
                items:
                  type: string
                maxItems: 64
                type: array
              drift:
                default: Repair
                description: Repair changes that others make to applied fields, or only Report them.
                enum:
                - Repair
                - Report
                type: string
              observe:
                description: >-
                  Objects that something else deploys. They count toward Ready, and are never
                  written.
                items:
                  properties:
                    apiVersion:
                      description: The objects' API version.
                      type: string
                    kind:
                      description: Their kind.
                      type: string
                    name:
                      description: One object.
                      maxLength: 253
                      minLength: 1
                      type: string
                    namespace:
                      description: "Their namespace. Absent: the Bundle's."
                      maxLength: 63
                      minLength: 1
                      type: string
                    selector:
                      description: All that match. At least one must.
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
                  - message: give either name or selector
                    rule: has(self.name) != has(self.selector)
                maxItems: 64
                type: array
              prune:
                default: true
                description: "Delete objects that leave the Bundle. Never a Namespace, CRD or PVC, nor one annotated keelson.dev/prune: \"false\"."
                type: boolean
              pruneFirst:
                description: >-
                  Prune before waiting for readiness, for an old object that holds a volume or a
                  port that a new one needs.
                type: boolean
              readinessRules:
                description: Rules that come before the cluster's ReadinessRules.
                items:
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
                maxItems: 32
                type: array
              resources:
                description: >-
                  Objects, written here. Whoever may read the Bundle can read them, so put
                  Secrets in a source.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              rollbackOnFailure:
                description: >-
                  Go back to the last revision that did not fail, if a new one fails or is not
                  ready in time. Revisions are kept in Secrets.
                type: boolean
              serviceAccountName:
                description: >-
                  Sources, writes, watches and pruning all use this account. You must be allowed
                  to impersonate it.
                maxLength: 253
                minLength: 1
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              sources:
                description: ConfigMaps and Secrets in this namespace whose every key holds manifests.
                items:
                  properties:
                    configMap:
                      description: A ConfigMap's name.
                      maxLength: 253
                      minLength: 1
                      type: string
                    secret:
                      description: A Secret's name.
                      maxLength: 253
                      minLength: 1
                      type: string
                  type: object
                  x-kubernetes-validations:
                  - message: give either configMap or secret
                    rule: has(self.configMap) != has(self.secret)
                maxItems: 64
                type: array
              suspend:
                default: false
                description: Write nothing and watch nothing.
                type: boolean
              timeout:
                description: "With rollbackOnFailure: how long a new revision may take to be ready. Absent: 5m."
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: must be a duration such as 90s, 15m or 1h30m
                  rule: self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')
            required:
            - serviceAccountName
            type: object
          status:
            description: What was applied, and how it is doing.
            properties:
              appliedRevision:
                description: The generation and the versions of the sources that were last applied in full.
                type: string
              conditions:
                description: Ready, Reconciling, Stalled and Drifted.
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
              inventory:
                description: Every object that the Bundle has applied or is about to, with its verdict.
                items:
                  properties:
                    apiVersion:
                      description: The object's API version.
                      type: string
                    digest:
                      description: A digest of the manifest that was applied. A Secret's leaves out the values.
                      type: string
                    drift:
                      description: >-
                        How the object differs from its manifest, and who changed it, while that is not
                        repaired.
                      type: string
                    expiresFrom:
                      description: "For a Job with a TTL: the earliest that the TTL can remove it. If it is gone before, somebody deleted it."
                      format: date-time
                      type: string
                    fields:
                      description: >-
                        A digest of the fields that the set owned after that. Whoever changes one takes
                        it away.
                      type: string
                    hook:
                      description: >-
                        It is a hook, so it is not repaired, and counts toward Ready only while it is
                        awaited.
                      type: boolean
                    kind:
                      description: The object's kind.
                      type: string
                    message:
                      description: What the rule saw.
                      type: string
                    name:
                      description: The object's name.
                      type: string
                    namespace:
                      description: The object's namespace, if it has one.
                      type: string
                    obsolete:
                      description: It has left the set, and is yet to be pruned.
                      type: boolean
                    rule:
                      description: The rule that gave the state.
                      type: string
                    state:
                      description: Ready, Progressing, Failed, Suspended, Terminating or Unknown.
                      enum:
                      - Ready
                      - Progressing
                      - Failed
                      - Suspended
                      - Terminating
                      - Unknown
                      - null
                      type: string
                    uid:
                      description: The object's UID. Absent while it is about to be created.
                      type: string
                    wave:
                      description: The object's wave, unless that is 0. Higher waves are deleted first.
                      format: int32
                      type: integer
                  type: object
                type: array
              observed:
                description: The observed objects, with their verdicts; at most 200, the unready first.
                items:
                  properties:
                    apiVersion:
                      description: The object's API version.
                      type: string
                    digest:
                      description: A digest of the manifest that was applied. A Secret's leaves out the values.
                      type: string
                    drift:
                      description: >-
                        How the object differs from its manifest, and who changed it, while that is not
                        repaired.
                      type: string
                    expiresFrom:
                      description: "For a Job with a TTL: the earliest that the TTL can remove it. If it is gone before, somebody deleted it."
                      format: date-time
                      type: string
                    fields:
                      description: >-
                        A digest of the fields that the set owned after that. Whoever changes one takes
                        it away.
                      type: string
                    hook:
                      description: >-
                        It is a hook, so it is not repaired, and counts toward Ready only while it is
                        awaited.
                      type: boolean
                    kind:
                      description: The object's kind.
                      type: string
                    message:
                      description: What the rule saw.
                      type: string
                    name:
                      description: The object's name.
                      type: string
                    namespace:
                      description: The object's namespace, if it has one.
                      type: string
                    obsolete:
                      description: It has left the set, and is yet to be pruned.
                      type: boolean
                    rule:
                      description: The rule that gave the state.
                      type: string
                    state:
                      description: Ready, Progressing, Failed, Suspended, Terminating or Unknown.
                      enum:
                      - Ready
                      - Progressing
                      - Failed
                      - Suspended
                      - Terminating
                      - Unknown
                      - null
                      type: string
                    uid:
                      description: The object's UID. Absent while it is about to be created.
                      type: string
                    wave:
                      description: The object's wave, unless that is 0. Higher waves are deleted first.
                      format: int32
                      type: integer
                  type: object
                type: array
              observedGeneration:
                description: The generation that this status describes.
                format: int64
                type: integer
              observedRevision:
                description: The generation and the versions of the sources that the conditions speak of.
                type: string
              progress:
                description: How far the latest change has come.
                properties:
                  completedSteps:
                    description: How many of its waves and hooks are done.
                    format: uint32
                    minimum: 0
                    type: integer
                  digest:
                    description: A digest of the manifests, without the values of Secrets.
                    type: string
                  finished:
                    description: What left the set has been pruned, too.
                    type: boolean
                  hasDeleteHooks:
                    description: The manifests have hooks that run when the set is deleted.
                    type: boolean
                  hookFailure:
                    description: How a hook failed. It does not run again until the spec or a source changes.
                    type: string
                  id:
                    description: Random. The hooks of this operation carry it.
                    type: string
                  operation:
                    description: Install, Upgrade, Rollback or Delete.
                    enum:
                    - Install
                    - Upgrade
                    - Rollback
                    - Delete
                    type: string
                  requestedBy:
                    description: >-
                      For a Bundle, the generation and the versions of the sources that asked for it.
                      For the command, digests of its folders.
                    type: string
                  written:
                    description: Every object has been written, and every hook has run.
                    type: boolean
                type: object
              revisions:
                description: The latest revision, and before it those whose manifests are kept.
                items:
                  description: One version of a set's manifests.
                  properties:
                    appliedBy:
                      description: The user who applied it with the command.
                      type: string
                    checksum:
                      description: Of the Secret that keeps its manifests, if there is one.
                      type: string
                    message:
                      description: Why it failed.
                      type: string
                    notKept:
                      description: Why its manifests could not be kept.
                      type: string
                    number:
                      description: It counts up from 1.
                      format: uint32
                      minimum: 0
                      type: integer
                    restores:
                      description: "For a rollback: the revision whose manifests it restores."
                      format: uint32
                      minimum: 0
                      type: integer
                    startedAt:
                      description: When it was first applied.
                      format: date-time
                      type: string
                    state:
                      description: Progressing, Applied (and not awaited), Ready or Failed.
                      enum:
                      - Progressing
                      - Applied
                      - Ready
                      - Failed
                      type: string
                  type: object
                type: array
            type: object
        required:
        - spec
        title: Bundle
        type: object
    served: true
    storage: true
    subresources:
      status: {}
