{{- if not .Values.certificates.issuer.name }}
{{- $name := include "sdcp.name" . }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-self-signed
  labels:
    {{- include "sdcp.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-authority
  labels:
    {{- include "sdcp.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: sdcp authority
  secretName: {{ $name }}-authority
  duration: 87600h
  # With a new key, pods that have renewed would not trust those that have not.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: {{ $name }}-self-signed, kind: Issuer, group: cert-manager.io}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}
  labels:
    {{- include "sdcp.labels" . | nindent 4 }}
spec:
  ca: {secretName: {{ $name }}-authority}
{{- end }}
