{{- define "heldout.labels" -}}
app.kubernetes.io/name: heldout
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "heldout.host" -}}
{{ .Release.Name }}-web.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "heldout.pod" -}}
enableServiceLinks: false
# Jobs and services leave orphans, which the pod's first process then reaps.
shareProcessNamespace: true
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "heldout.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
envFrom:
  - configMapRef: { name: {{ .Release.Name }}-settings }
  - secretRef: { name: {{ quote .Values.existingSecret }} }
{{- end }}

{{- define "heldout.settings" -}}
{{- if eq (empty .Values.storage.existingClaim) (empty .Values.storage.bucket) }}
{{- fail "Set either storage.bucket or storage.existingClaim: the console and its workers must share their files." }}
{{- end }}
{{- $hosts := printf "%s,%s" (include "heldout.host" .) (get .Values.env "HELDOUT_ALLOWED_HOSTS") }}
{{- $ours := dict "HELDOUT_PUBLIC_URL" (trimSuffix "/" .Values.publicUrl) "HELDOUT_ALLOWED_HOSTS" $hosts }}
{{- $_ := set $ours "HELDOUT_DATA_DIR" "/home/heldout/data" }}
{{- with .Values.storage.bucket }}{{ $_ := set $ours "HELDOUT_S3_BUCKET" . }}{{ end }}
{{- toYaml (merge $ours .Values.env) }}
{{- end }}

{{- define "heldout.clusters" -}}
{{- $url := printf "http://%s:%d" (include "heldout.host" .) (int .Values.web.port) }}
{{- $defaults := dict "scheduler" "kubernetes" "kubeconfig" "/run/heldout/kubeconfig" "console_url" $url "folder" "/heldout" }}
{{- $clusters := dict }}
{{- range $name, $cluster := .Values.clusters }}
{{- $_ := set $clusters $name (merge (deepCopy $cluster) $defaults) }}
{{- end }}
{{- /* Helm reads every number as a float, and the API server refuses 60.0 where it wants 60. */}}
{{- regexReplaceAll "(?m)( = -?[0-9]+)\\.0$" (toToml $clusters) "${1}" }}
{{- end }}
