{{- $metrics := or .Values.metrics.enabled .Values.metrics.podMonitor .Values.metrics.rules }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "pgmemtrace.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "pgmemtrace.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pgmemtrace.labels" . | nindent 8 }}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: pgmemtrace
          image: {{ printf "%s:%s" (required "set image.repository to where you have pushed the image" .Values.image.repository) (toString (.Values.image.tag | default .Chart.AppVersion)) | quote }}
          args:
            - record
            - --all
            - --dir=/var/lib/pgmemtrace
            - {{ print "--keep=" .Values.recordings.keep | quote }}
            - {{ print "--max-size=" .Values.recordings.maxSize | quote }}
            {{- if .Values.guard.enabled }}
            - --guard
            {{- end }}
            {{- with .Values.guard.limit }}
            - {{ print "--guard-limit=" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
            {{- if $metrics }}
            - --listen=[$(POD_IP)]:{{ .Values.metrics.port }}
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
          ports:
            - { name: metrics, containerPort: {{ .Values.metrics.port }} }
            {{- end }}
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
            # The default profiles of both forbid reading some of the processes of other containers.
            appArmorProfile: { type: Unconfined }
            seLinuxOptions: { type: spc_t }
            capabilities:
              drop: [ALL]
              # docs/trust.md says what each is for.
              add:
                - BPF
                - PERFMON
                - SYS_PTRACE
                - DAC_READ_SEARCH
                - CHECKPOINT_RESTORE
                - SYSLOG
                - IPC_LOCK
                - SYS_RESOURCE
                {{- if or .Values.guard.enabled .Values.guard.limit }}
                - KILL
                - SETUID
                - SETGID
                {{- end }}
          volumeMounts:
            - { name: recordings, mountPath: /var/lib/pgmemtrace }
            - { name: pod-names, mountPath: /var/log/pods, readOnly: true }
            - { name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true }
      volumes:
        - name: recordings
          hostPath: { path: {{ quote .Values.recordings.hostPath }}, type: DirectoryOrCreate }
        - name: pod-names
          hostPath: { path: /var/log/pods, type: Directory }
        - name: cgroups
          hostPath: { path: /sys/fs/cgroup, type: Directory }
