{{- $groups := list }}
{{- range (include "sdcp.pools" . | fromJson).all }}
{{- $groups = append $groups .group }}
{{- end }}
{{- range uniq $groups }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "sdcp.name" $ }}-{{ . }}
  labels:
    {{- include "sdcp.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  # A pod must be found before it can be ready, and while it drains.
  publishNotReadyAddresses: true
  selector:
    {{- include "sdcp.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ . }}
  ports:
    - {name: sdcp, port: 7001}  # This name makes the SRV records _sdcp._tcp.
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "sdcp.name" . }}
  labels:
    {{- include "sdcp.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.api.service.annotations }}
spec:
  type: {{ .Values.api.service.type }}
  selector:
    {{- include "sdcp.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports:
    - name: {{ if .Values.api.tlsSecret }}https{{ else }}http{{ end }}
      port: {{ int .Values.api.service.port }}
      targetPort: api
