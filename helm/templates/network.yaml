{{- if .Values.networkPolicy.enabled }}
{{- range $name, $cluster := .Values.clusters }}
{{- if not $cluster.kubeconfig }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-jobs-{{ sha256sum $name | trunc 8 }}
  namespace: {{ quote $cluster.namespace }}
  labels: {{- include "heldout.labels" $ | nindent 4 }}
spec:
  podSelector: { matchLabels: { heldout/cluster: {{ quote $name }} } }
  policyTypes: [Ingress, Egress]
  egress:
    # No selector can say "the same run". Each run has a policy of its own, which lets only its own pods in.
    - to: [{ podSelector: { matchLabels: { heldout/cluster: {{ quote $name }} } } }]
    - to:
        - namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: {{ quote $.Release.Namespace }} } }
          podSelector:
            matchLabels:
              app.kubernetes.io/component: web
              {{- include "heldout.labels" $ | nindent 14 }}
      ports: [{ protocol: TCP, port: {{ int $.Values.web.port }} }]
    # At any address, since a node's own DNS cache is link-local.
    - ports: [{ protocol: UDP, port: 53 }, { protocol: TCP, port: 53 }]
    # Private addresses are where pods, nodes, Postgres and Redis are. Link-local ones hand out a cloud's credentials.
    {{- $closed := list "10.0.0.0/8" "172.16.0.0/12" "192.168.0.0/16" "100.64.0.0/10" "169.254.0.0/16" }}
    {{- $closed6 := list }}
    {{- range $.Values.networkPolicy.closed }}
    {{- if contains ":" . }}{{ $closed6 = append $closed6 . }}{{ else }}{{ $closed = append $closed . }}{{ end }}
    {{- end }}
    - to:
        - ipBlock: { cidr: 0.0.0.0/0, except: {{ toJson $closed }} }
        - ipBlock: { cidr: "2000::/3", except: {{ toJson $closed6 }} }
    {{- range $.Values.networkPolicy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
