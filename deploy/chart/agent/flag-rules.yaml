# Rules that the agent's ClusterRole gets only when the agent runs with one of these switches.
set-node-addresses:
# The agent lifts the Node's "uninitialized" taint.
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
