apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "metadata" (list . "ebpf-agent") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ebpf-agent}
  updateStrategy:
    # No surge: a node has one daemon at a time, and its kernel enforces in between.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ebpf-agent}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metrics.port | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: ebpf-agent
      priorityClassName: {{ .Values.priorityClassName | quote }}
      hostPID: true
      hostNetwork: true  # so that it starts before the pod network, and the pods on it
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: daemon
          {{- include "image" . | nindent 10 }}
          # A pod can't ask for the node's cgroup namespace without being privileged.
          command: [nsenter, --cgroup=/proc/1/ns/cgroup, ebpf-agent, daemon]
          env:
            - name: EBPF_AGENT_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: EBPF_AGENT_METRICS_ADDRESS, value: "[$(NODE_ADDRESS)]:{{ .Values.metrics.port }}"}
            - {name: EBPF_AGENT_POLICY, value: /etc/ebpf-agent/policy.yaml}
            - {name: EBPF_AGENT_DAEMONSET, value: {{ .Release.Namespace }}/ebpf-agent}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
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
          resources: {{ toJson .Values.resources }}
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
            {{- if .Values.nodeUsers }}
            - {name: users, mountPath: /etc/passwd, readOnly: true}
            - {name: groups, mountPath: /etc/group, readOnly: true}
            {{- end }}
            {{- if .Values.decisionPoint.enabled }}
            - {name: ebpf-agent-decisions, mountPath: /etc/ebpf-agent-decisions, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: ebpf-agent-policy, configMap: {name: ebpf-agent}}
        - {name: ebpf-agent-tmp, emptyDir: {}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: sockets, hostPath: {path: /run/ebpf-agent, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/ebpf-agent, type: DirectoryOrCreate}}
        {{- if .Values.nodeUsers }}
        - {name: users, hostPath: {path: /etc/passwd, type: File}}
        - {name: groups, hostPath: {path: /etc/group, type: File}}
        {{- end }}
        {{- if .Values.decisionPoint.enabled }}
        - name: ebpf-agent-decisions
          secret:
            secretName: {{ .Values.decisionPoint.secretName | quote }}
            defaultMode: 0400
            items: [{key: ca.crt, path: ca.crt}, {key: token, path: token}]
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
