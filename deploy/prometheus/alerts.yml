groups:
  - name: airtakt-urllc-alerts
    rules:
      - alert: AirtaktBudgetBurningFast
        expr: flow:airtakt_urllc_budget_burn:ratio_rate5m > 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.device }} ({{ $labels.direction }}) is down {{ $value | printf "%.0f" }} times as much as it may be.'
      - alert: AirtaktBudgetBurning
        expr: flow:airtakt_urllc_budget_burn:ratio_rate1h > 1 and flow:airtakt_urllc_budget_burn:ratio_rate5m > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.device }} ({{ $labels.direction }}) was down {{ $value | printf "%.1f" }} times as much as it may be in the last hour.'
      # A probability needs some history: an hour at least.
      - alert: AirtaktSensitivityExceeded
        expr: |
          flow:airtakt_urllc_below_requirement:avg1d > airtakt_urllc_sensitivity_ratio
            and flow:airtakt_urllc_below_requirement:avg1d offset 1h
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.device }} ({{ $labels.direction }}) was below its required availability for {{ $value | humanizePercentage }} of the last day.'
      - alert: AirtaktRequirementUnreachable
        expr: airtakt_urllc_unreachable == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.device }} ({{ $labels.direction }}) misses its requirement even when no learning runs.'

  - name: airtakt-learning-alerts
    rules:
      - alert: AirtaktPlansUnprotected
        expr: site:airtakt_unprotected_plans:ratio_rate15m > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The guard could not protect {{ $value | humanizePercentage }} of the plans of site {{ $labels.site }}.'
      - alert: AirtaktFallbackPlanning
        expr: increase(airtakt_fallbacks_total[10m]) > 1.5
        labels: {severity: warning}
        annotations:
          summary: 'The heuristic plans for site {{ $labels.site }} in place of the model: {{ $labels.cause }}.'
      - alert: AirtaktRoundsTimingOut
        expr: site:airtakt_timed_out_rounds:ratio_rate15m > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the rounds of site {{ $labels.site }} time out.'

  - name: airtakt-sensor-alerts
    rules:
      # Where the limit binds, the power rule holds the mean right at it: hence the margin.
      - alert: AirtaktSensorAgeOverLimit
        expr: class:airtakt_sensor_peak_age_seconds:mean5m > 1.05 * airtakt_sensor_peak_age_limit_seconds
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The mean peak age of sensor class {{ $labels.class }} is {{ $value | humanizeDuration }}, over its limit.'
      # Violations are rare and come in bursts, so a few prove nothing.
      - alert: AirtaktSensorQueuesOverLimit
        expr: |
          class:airtakt_sensor_violations:ratio_rate1h > 2 * airtakt_sensor_violation_limit_ratio
            and increase(airtakt_sensor_violations_total[1h]) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the samples of sensor class {{ $labels.class }} wait beyond the queue limit.'
      - alert: AirtaktSensorsInfeasible
        expr: class:airtakt_sensor_infeasible_decisions:ratio_rate15m > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'No power was enough for {{ $value | humanizePercentage }} of the allocations of sensor class {{ $labels.class }}.'
      - alert: AirtaktSensorLimitOutOfReach
        expr: airtakt_sensor_limit_out_of_reach == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Not even full power keeps the {{ $labels.limit }} limit of sensor class {{ $labels.class }}.'

  - name: airtakt-daemon-alerts
    rules:
      - alert: AirtaktDown
        expr: up{job="airtakt"} == 0 or absent(up{job="airtakt"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the daemon.
      - alert: AirtaktStateNotWritable
        expr: airtakt_state_writable == 0
        labels: {severity: critical}
        annotations:
          summary: The daemon cannot write its state, and refuses plans.
      - alert: AirtaktCallsRefused
        expr: rate(airtakt_calls_total{code!="OK"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Calls of {{ $labels.method }} keep getting {{ $labels.code }}.'
      - alert: AirtaktSourceStale
        expr: airtakt_source_stale == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'Source {{ $labels.source }} of site {{ $labels.site }} has gone silent.'
      # Aggregated, so that a changing reason does not restart the wait.
      - alert: AirtaktDeviceUnresolved
        expr: max without (reason) (airtakt_device_unresolved{reason!="idle"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'The radio link of {{ $labels.device }} at site {{ $labels.site }} is not identified.'
      - alert: AirtaktRecordingFull
        expr: airtakt_recording_full == 1
        labels: {severity: info}
        annotations:
          summary: 'The recording of site {{ $labels.site }} takes no more.'
