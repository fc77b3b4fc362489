# Generated from api/src by `make crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeagents.keelson.dev
spec:
  group: keelson.dev
  names:
    categories:
    - keelson
    kind: NodeAgent
    plural: nodeagents
    shortNames:
    - nag
    singular: nodeagent
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.running
      name: Running
      type: boolean
    - jsonPath: .status.need
      name: Need
      type: string
    - jsonPath: .status.bootedAt
      name: Booted
      type: date
    - jsonPath: .status.message
      name: Message
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Where the operator and one node's agent meet. The operator makes it; do not
          edit it.
        properties:
          spec:
            default: {}
            description: What the operator tells the agent, and remembers about the node.
            properties:
              announced:
                description: The last report that was announced in an Event.
                type: string
              nodeUID:
                default: ""
                description: The Node that this object belongs to.
                type: string
              order:
                description: The order to reboot.
                properties:
                  bootID:
                    description: The boot to end.
                    type: string
                  claimBy:
                    description: The agent does not claim the order after this time.
                    format: date-time
                    type: string
                  expiresAt:
                    description: A restarted agent does not repeat the order after this time.
                    format: date-time
                    type: string
                  nodeUID:
                    description: The Node to reboot.
                    type: string
                  triggers:
                    description: The triggers that asked for the reboot.
                    items:
                      type: string
                    type: array
                  turn:
                    description: The turn that placed the order.
                    type: string
                required:
                - bootID
                - claimBy
                - expiresAt
                - nodeUID
                - turn
                type: object
              ping:
                description: >-
                  The agent copies this to status.pong, which shows that it runs without any
                  heartbeat.
                type: string
              powerOrder:
                description: The order to switch the machine off and on, which is for the power controller.
                properties:
                  bootID:
                    description: The boot to end.
                    type: string
                  claimBy:
                    description: The order is not claimed after this time.
                    format: date-time
                    type: string
                  isNotReady:
                    description: >-
                      The node is not Ready and may have pods. It is switched off only while that
                      lasts, and is then tainted.
                    type: boolean
                  isWithdrawn:
                    description: The turn is stepping back, so the machine must not be switched off.
                    type: boolean
                  nodeUID:
                    description: The Node to switch off and on.
                    type: string
                  stageTimeoutSeconds:
                    description: How long each stage may take before the cycle fails or needs a person.
                    format: uint64
                    minimum: 0
                    type: integer
                  turn:
                    description: The turn that placed the order.
                    type: string
                required:
                - bootID
                - claimBy
                - isNotReady
                - nodeUID
                - stageTimeoutSeconds
                - turn
                type: object
              quarantinedBootID:
                description: >-
                  A boot that began with the need still there. The operator asks for no reboot
                  until the need clears.
                type: string
              repair:
                description: The node's recent repairs.
                properties:
                  announced:
                    description: The last fault that got an Event in place of a repair.
                    type: string
                  attempts:
                    description: When each of the last day's attempts ended.
                    items:
                      description: >-
                        Time is a wrapper around time.Time which supports correct marshaling to YAML
                        and JSON.  Wrappers are provided for many of the factory methods that the time
                        package offers.
                      format: date-time
                      type: string
                    type: array
                  snoozedUntil:
                    description: A person called a repair off, and the operator asks for none before this time.
                    format: date-time
                    type: string
                type: object
              snoozedUntil:
                description: A person cancelled a turn, and the operator asks for no reboot before this time.
                format: date-time
                type: string
              turn:
                description: The turn under way. Only that turn can place an order.
                type: string
              upgrades:
                description: The node's last run of each NodeUpgrade that has no verify.
                items:
                  description: A node's last run of one NodeUpgrade.
                  properties:
                    revision:
                      description: Its revision at that time.
                      type: string
                    startedAt:
                      description: When the turn began.
                      format: date-time
                      type: string
                    uid:
                      description: The NodeUpgrade's UID.
                      type: string
                  required:
                  - startedAt
                  - uid
                  type: object
                type: array
            type: object
          status:
            description: What the agent reports. It is written on change only.
            properties:
              bootID:
                description: The boot that this report describes.
                maxLength: 128
                type: string
              bootedAt:
                description: When that boot began.
                format: date-time
                type: string
              cannotReboot:
                description: Why logind would not reboot the host. It is looked for at the same times.
                maxLength: 512
                type: string
              claim:
                description: The order that the agent took on.
                properties:
                  attempts:
                    description: How often the agent has begun to carry it out.
                    format: int32
                    type: integer
                  refusal:
                    description: The host's answer, if it definitely will not reboot.
                    maxLength: 512
                    type: string
                  turn:
                    description: The turn whose order this is.
                    maxLength: 128
                    type: string
                required:
                - attempts
                - turn
                type: object
              inhibitedBy:
                description: >-
                  Who holds a block shutdown inhibitor. The agent looks only while a reboot is
                  needed or asked for.
                maxLength: 512
                type: string
              message:
                description: Why a reboot is required, and what the agent cannot do or tell.
                maxLength: 2048
                type: string
              need:
                description: >-
                  Required if any trigger says so, else Unknown if any cannot tell, else
                  NotRequired.
                enum:
                - Required
                - NotRequired
                - Unknown
                type: string
              needSince:
                description: Since when a reboot has been required.
                format: date-time
                type: string
              os:
                description: "With --os-root: what the host runs."
                properties:
                  group:
                    description: GROUP in update.conf.
                    maxLength: 128
                    type: string
                  id:
                    description: ID in os-release.
                    maxLength: 128
                    type: string
                  version:
                    description: VERSION in os-release.
                    maxLength: 128
                    type: string
                type: object
              pong:
                description: The last spec.ping that the agent saw.
                maxLength: 128
                type: string
              running:
                description: False once the agent has shut down.
                type: boolean
              triggers:
                description: Each trigger's answer.
                items:
                  properties:
                    message:
                      description: What it saw.
                      maxLength: 512
                      type: string
                    name:
                      description: sentinel, sentinel-command or update-engine.
                      maxLength: 64
                      type: string
                    need:
                      description: Unknown means that it cannot tell.
                      enum:
                      - Required
                      - NotRequired
                      - Unknown
                      type: string
                  required:
                  - name
                  - need
                  type: object
                maxItems: 8
                type: array
              version:
                description: The agent's version.
                maxLength: 64
                type: string
            type: object
        title: NodeAgent
        type: object
    served: true
    storage: true
    subresources:
      status: {}
