apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "metadata" (list . "ebpf-agent") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ebpf-agent
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebpf-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ebpf-agent}
subjects:
  - {kind: ServiceAccount, name: ebpf-agent, namespace: {{ .Release.Namespace | quote }}}
---
# To tell an uninstall from an update.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "metadata" (list . "ebpf-agent") | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [ebpf-agent]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "metadata" (list . "ebpf-agent") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ebpf-agent}
subjects:
  - {kind: ServiceAccount, name: ebpf-agent, namespace: {{ .Release.Namespace | quote }}}
