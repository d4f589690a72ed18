apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-web
  labels: {{- include "heldout.labels" . | nindent 4 }}
spec:
  # It migrates the database as it starts, so two versions must not run together. Jobs spool their reports meanwhile.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels:
      app.kubernetes.io/component: web
      {{- include "heldout.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: web
        {{- include "heldout.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include "heldout.settings" . | sha256sum }}
    spec:
      {{- include "heldout.pod" . | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: web
          image: {{ quote .Values.images.web }}
          command: [heldout, up, --no-worker, --host, {{ quote .Values.web.address }}, --port, "{{ int .Values.web.port }}"]
          {{- include "heldout.container" . | nindent 10 }}
          ports: [{ name: http, containerPort: {{ int .Values.web.port }} }]
          resources: {{ toJson .Values.web.resources }}
          # An hour, for a migration of a large database.
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 5, failureThreshold: 720 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 10, failureThreshold: 12 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, timeoutSeconds: 10 }
          volumeMounts:
            - { name: data, mountPath: /home/heldout/data }
            {{- if .Values.storage.existingClaim }}
            - { name: storage, mountPath: /home/heldout/data/storage }
            {{- end }}
      volumes:
        - { name: data, emptyDir: {} }
        {{- with .Values.storage.existingClaim }}
        - { name: storage, persistentVolumeClaim: { claimName: {{ quote . }} } }
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-web
  labels: {{- include "heldout.labels" . | nindent 4 }}
spec:
  selector:
    app.kubernetes.io/component: web
    {{- include "heldout.labels" . | nindent 4 }}
  ports: [{ name: http, port: {{ int .Values.web.port }}, targetPort: http }]
{{- if .Values.ingress.enabled }}
{{- $host := (urlParse .Values.publicUrl).hostname }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ .Release.Name }}-web
  labels: {{- include "heldout.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls: [{ hosts: [{{ quote $host }}], secretName: {{ quote . }} }]
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: { service: { name: {{ .Release.Name }}-web, port: { name: http } } }
{{- end }}
