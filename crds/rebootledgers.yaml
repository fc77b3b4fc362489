# Generated from api/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rebootledgers.keelson.dev
spec:
  group: keelson.dev
  names:
    categories:
    - keelson
    kind: RebootLedger
    plural: rebootledgers
    shortNames:
    - rbl
    singular: rebootledger
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Whose turn it is, cluster-wide. The operator makes it; do not edit it.
        properties:
          spec:
            default: {}
            description: Slots and failures. They share an object so that one write changes both.
            properties:
              failures:
                additionalProperties:
                  properties:
                    at:
                      description: When it was recorded.
                      format: date-time
                      type: string
                    nodeName:
                      description: The node's name.
                      type: string
                    nodeUID:
                      description: The node's UID.
                      type: string
                    policyUID:
                      description: "The policy that it counts against. Empty: the defaults."
                      type: string
                    reason:
                      description: The NodeReboot's status.reason.
                      type: string
                  required:
                  - at
                  - nodeName
                  - nodeUID
                  - policyUID
                  - reason
                  type: object
                default: {}
                description: The failures since each policy's last `keelson resume`, by turn.
                type: object
              slots:
                additionalProperties:
                  properties:
                    failed:
                      default: false
                      description: The turn's failure is on record, but its order may still be carried out.
                      type: boolean
                    isUndrained:
                      description: >-
                        It is the one slot for a node that is not Ready, which is no part of
                        maxConcurrent.
                      type: boolean
                    nodeName:
                      default: ""
                      description: The node's name.
                      type: string
                    policyUID:
                      default: ""
                      description: "The policy that gave it. Empty: the defaults."
                      type: string
                    requestUID:
                      default: ""
                      description: The NodeReboot that the slot was given to. Empty once it has been taken back.
                      type: string
                    turn:
                      default: ""
                      description: Names the attempt. It is never reused.
                      type: string
                    upgrade:
                      description: "The status.upgrade.digest of the upgrade that it was given for. Empty: none."
                      type: string
                  type: object
                default: {}
                description: The turns under way, by Node UID.
                type: object
            type: object
        title: RebootLedger
        type: object
    served: true
    storage: true
