apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: uplinks.example.org
spec:
  group: example.org
  scope: Cluster
  names: {kind: Uplink, plural: uplinks, singular: uplink, shortNames: [ul], categories: [links]}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    additionalPrinterColumns:
    - {name: Gateway, type: string, jsonPath: .spec.gateway}
    - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
    - {name: Route, type: string, jsonPath: '.spec.routes[0].cidr', priority: 1}
    schema:
      openAPIV3Schema:
        type: object
        required: [spec]
        properties:
          spec:
            type: object
            required: [gateway]
            properties:
              gateway:
                type: string
                format: ipv4
                x-kubernetes-validations:
                - {rule: self == oldSelf, message: gateway is immutable}
              mtu: {type: integer, minimum: 1280, maximum: 9000, default: 1500}
              mode: {type: string, enum: [Active, Standby]}
              device: {type: string, pattern: '^[a-z0-9]*$', minLength: 2, maxLength: 15}
              routes:
                type: array
                minItems: 1
                maxItems: 2
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys: [cidr]
                items:
                  type: object
                  required: [cidr]
                  properties:
                    cidr: {type: string, format: cidr}
                    metric: {type: integer, default: 100}
          status:
            type: object
            properties:
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type: {type: string}
                    status: {type: string}
