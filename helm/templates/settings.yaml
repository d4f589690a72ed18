apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-settings
  labels: {{- include "heldout.labels" . | nindent 4 }}
data: {{- include "heldout.settings" . | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-clusters
  labels: {{- include "heldout.labels" . | nindent 4 }}
data:
  clusters.toml: {{ include "heldout.clusters" . | quote }}
  kubeconfig: |
    current-context: own
    contexts: [{ name: own, context: { cluster: own, user: own } }]
    clusters:
      - name: own
        cluster:
          server: {{ quote .Values.apiServer }}
          certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users: [{ name: own, user: { tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token } }]
