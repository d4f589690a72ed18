# A worker that comes back with its data gets back its name and its runs.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-worker
  labels: {{- include "heldout.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.worker.replicas }}
  serviceName: {{ .Release.Name }}-worker
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/component: worker
      {{- include "heldout.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: worker
        {{- include "heldout.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include "heldout.settings" . | sha256sum }}
        checksum/clusters: {{ include "heldout.clusters" . | sha256sum }}
    spec:
      {{- include "heldout.pod" . | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-worker
      automountServiceAccountToken: {{ not (empty .Values.clusters) }}
      # Its own jobs get their grace period, and then their outputs are stored.
      terminationGracePeriodSeconds: 600
      containers:
        - name: worker
          image: {{ quote .Values.images.worker }}
          command: [heldout, worker, --price-per-hour, {{ quote .Values.worker.pricePerHour }}]
          {{- include "heldout.container" . | nindent 10 }}
          {{- if .Values.clusters }}
          env: [{ name: HELDOUT_CLUSTERS, value: /run/heldout/clusters.toml }]
          {{- end }}
          resources: {{ toJson .Values.worker.resources }}
          # No liveness probe: an outage of the database must not kill the jobs in this pod.
          readinessProbe: { exec: { command: [worker-health] }, periodSeconds: 30, timeoutSeconds: 20 }
          volumeMounts:
            - { name: data, mountPath: /home/heldout/data }
            - { name: clusters, mountPath: /run/heldout, readOnly: true }
            - { name: memory, mountPath: /dev/shm }
            {{- if .Values.storage.existingClaim }}
            - { name: storage, mountPath: /home/heldout/data/storage }
            {{- end }}
      volumes:
        - { name: clusters, configMap: { name: {{ .Release.Name }}-clusters } }
        - { name: memory, emptyDir: { medium: Memory } }
        {{- with .Values.storage.existingClaim }}
        - { name: storage, persistentVolumeClaim: { claimName: {{ quote . }} } }
        {{- end }}
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.worker.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: { requests: { storage: {{ quote .Values.worker.dataSize }} } }
