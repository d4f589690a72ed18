apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-worker
  labels: {{- include "heldout.labels" . | nindent 4 }}
{{- $namespaces := list }}
{{- range .Values.clusters }}
{{- if not .kubeconfig }}{{ $namespaces = append $namespaces .namespace }}{{ end }}
{{- end }}
{{- range uniq $namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $.Release.Name }}-worker
  namespace: {{ quote . }}
  labels: {{- include "heldout.labels" $ | nindent 4 }}
rules:
  - { apiGroups: [batch], resources: [jobs], verbs: [create, list, patch, delete] }
  - { apiGroups: [""], resources: [secrets], verbs: [create, patch, delete] }
  - { apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, patch, delete] }
  - { apiGroups: [""], resources: [pods, events], verbs: [list] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $.Release.Name }}-worker
  namespace: {{ quote . }}
  labels: {{- include "heldout.labels" $ | nindent 4 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $.Release.Name }}-worker }
subjects: [{ kind: ServiceAccount, name: {{ $.Release.Name }}-worker, namespace: {{ quote $.Release.Namespace }} }]
{{- end }}
