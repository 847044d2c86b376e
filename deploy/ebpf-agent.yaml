---
# Source: ebpf-agent/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ebpf-agent
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ebpf-agent
---
# Source: ebpf-agent/templates/policy.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: ebpf-agent
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ebpf-agent
data:
  policy.yaml: |
    version: 1

---
# Source: ebpf-agent/templates/rbac.yaml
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
# Source: ebpf-agent/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ebpf-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ebpf-agent}
subjects:
  - {kind: ServiceAccount, name: ebpf-agent, namespace: "kube-system"}
---
# Source: ebpf-agent/templates/rbac.yaml
# To tell an uninstall from an update.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ebpf-agent
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ebpf-agent
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [ebpf-agent]
    verbs: [list, watch]
---
# Source: ebpf-agent/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ebpf-agent
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ebpf-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ebpf-agent}
subjects:
  - {kind: ServiceAccount, name: ebpf-agent, namespace: "kube-system"}

---
# Source: ebpf-agent/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebpf-agent
  namespace: kube-system
  labels:
    app.kubernetes.io/name: ebpf-agent
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ebpf-agent}
  updateStrategy:
    # No surge: a node has one daemon at a time, and its kernel enforces in between.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ebpf-agent}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: ebpf-agent
      priorityClassName: "system-node-critical"
      hostPID: true
      hostNetwork: true  # so that it starts before the pod network, and the pods on it
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{"operator":"Exists"}]
      containers:
        - name: daemon
          image: "example.com/ebpf-agent:0.1.0"
          imagePullPolicy: IfNotPresent
          # A pod can't ask for the node's cgroup namespace without being privileged.
          command: [nsenter, --cgroup=/proc/1/ns/cgroup, ebpf-agent, daemon]
          env:
            - name: EBPF_AGENT_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: EBPF_AGENT_METRICS_ADDRESS, value: "[$(NODE_ADDRESS)]:9464"}
            - {name: EBPF_AGENT_POLICY, value: /etc/ebpf-agent/policy.yaml}
            - {name: EBPF_AGENT_DAEMONSET, value: kube-system/ebpf-agent}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {"limits":{"memory":"1Gi"},"requests":{"cpu":"100m","memory":"320Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # The default profiles keep a container from other containers' processes.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN     # load BPF programs, and enter namespaces
                - NET_ADMIN     # attach to the root cgroup's packets
                - SYSLOG        # find kernel symbols
                - SYS_PTRACE    # inspect processes, and park those that wait for an answer
                - KILL
                - DAC_OVERRIDE  # other users' entries in /proc, and their cgroups
          volumeMounts:
            - {name: ebpf-agent-policy, mountPath: /etc/ebpf-agent, readOnly: true}
            - {name: ebpf-agent-tmp, mountPath: /tmp}
            - {name: bpf, mountPath: /sys/fs/bpf}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: sockets, mountPath: /run/ebpf-agent}
            - {name: state, mountPath: /var/lib/ebpf-agent}
            - {name: users, mountPath: /etc/passwd, readOnly: true}
            - {name: groups, mountPath: /etc/group, readOnly: true}
      volumes:
        - {name: ebpf-agent-policy, configMap: {name: ebpf-agent}}
        - {name: ebpf-agent-tmp, emptyDir: {}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: sockets, hostPath: {path: /run/ebpf-agent, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/ebpf-agent, type: DirectoryOrCreate}}
        - {name: users, hostPath: {path: /etc/passwd, type: File}}
        - {name: groups, hostPath: {path: /etc/group, type: File}}
