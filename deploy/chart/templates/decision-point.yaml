{{- if .Values.decisionPoint.enabled }}
{{- $point := .Values.decisionPoint }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "metadata" (list . "ebpf-agent-decisions") | nindent 2 }}
data:
  policy.cedar: {{ required "give decisionPoint.cedar, the policy to serve" $point.cedar | toJson }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "metadata" (list . "ebpf-agent-decisions") | nindent 2 }}
spec:
  selector: {app.kubernetes.io/name: ebpf-agent-decisions}
  ports:
    - {name: https, port: 9443}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "metadata" (list . "ebpf-agent-decisions") | nindent 2 }}
spec:
  replicas: {{ $point.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: ebpf-agent-decisions}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ebpf-agent-decisions}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          {{- include "image" . | nindent 10 }}
          args:
            - policy
            - serve
            - --cedar=/policy/policy.cedar
            - --listen=[::]:9443
            - --tls-cert=/secret/tls.crt
            - --tls-key=/secret/tls.key
            - --token-file=/secret/token
          ports:
            - {name: https, containerPort: 9443}
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $point.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: ebpf-agent-policy, mountPath: /policy, readOnly: true}
            - {name: ebpf-agent-secret, mountPath: /secret, readOnly: true}
            - {name: ebpf-agent-tmp, mountPath: /tmp}
      volumes:
        - {name: ebpf-agent-policy, configMap: {name: ebpf-agent-decisions}}
        - {name: ebpf-agent-tmp, emptyDir: {}}
        - name: ebpf-agent-secret
          secret:
            secretName: {{ required "give decisionPoint.secretName" $point.secretName | quote }}
            defaultMode: 0440
{{- end }}
