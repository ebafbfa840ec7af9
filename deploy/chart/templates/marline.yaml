{{- /* The objects are in agent/objects.yaml. This only fills in its placeholders. */}}
{{- $healthPort := "10256" }}
{{- range .Values.args }}{{ if regexMatch "^--without=.*services" . }}{{ $healthPort = "10266" }}{{ end }}{{ end }}

{{- $rules := list }}
{{- range regexFindAll "(?m)^# agent-rule: .*" (.Files.Get "crds/crds.yaml") -1 }}
  {{- $rules = append $rules (trimPrefix "# agent-rule: " . | fromYaml) }}
{{- end }}
{{- range $flag, $more := .Files.Get "agent/flag-rules.yaml" | fromYaml }}
  {{- if has (print "--" $flag) $.Values.args }}{{ $rules = concat $rules $more }}{{ end }}
{{- end }}

{{- $server := required "set apiServer to the API's own URL" .Values.apiServer }}
{{- if regexMatch "^https://kubernetes\\.default(\\.svc[^:/]*)?(:|/|$)" $server }}
  {{- fail "apiServer is a Service's name, which the agent cannot look up; set it to the API's own URL" }}
{{- end }}
{{- if and (regexMatch "^https://10\\.96\\.0\\.1(:|/|$)" $server) (eq $healthPort "10256") }}
  {{- fail "apiServer is a ClusterIP, which does not work until the agent runs; set it to the API's own URL" }}
{{- end }}
{{- $args := concat (list "agent" (print "--api-server=" $server)) .Values.args }}

{{- .Files.Get "agent/objects.yaml"
  | replace "- $MORE_RULES" (toYaml $rules)
  | replace "$HEALTH_HOST" "127.0.0.1"
  | replace "$HEALTH_PORT" $healthPort
  | replace "$STATE_DIR" "/var/lib/marline"
  | replace "$CNI_BIN_DIR" "/opt/cni/bin"
  | replace "$CNI_CONF_DIR" "/etc/cni/net.d"
  | replace "$IMAGE" (quote .Values.image)
  | replace "$ARGS" (toJson $args) }}
