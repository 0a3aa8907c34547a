groups:
  - name: skinray
    rules:
      - alert: SkinrayMissedNight
        expr: time() - skinray_nightly_last_success_timestamp_seconds > 26 * 3600
        labels: {severity: critical}
        annotations:
          summary: "No scoring run into {{ $labels.results }} has succeeded for {{ $value | humanizeDuration }}"

      - alert: SkinrayNeverRan
        expr: absent(skinray_nightly_last_success_timestamp_seconds)
        for: 26h
        labels: {severity: critical}
        annotations:
          summary: No successful scoring run is on record. Check the schedule and the Pushgateway

      - alert: SkinrayNightFailed
        expr: skinray_nightly_failed == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The last run into {{ $labels.results }} failed. Its log, or its summary in _runs/, gives the cause"

      - alert: SkinrayNightlyErrors
        expr: >
          skinray_nightly_files{outcome="errors"} / ignoring (outcome) skinray_nightly_files{outcome="new"} > 0.05
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the new files for {{ $labels.results }} were unreadable"

      # These do not fail a run, since some, such as lost+found, are permanent.
      - alert: SkinrayInaccessibleFiles
        expr: >
          skinray_nightly_files{outcome="inaccessible"} > skinray_nightly_files{outcome="inaccessible"} offset 1d
        labels: {severity: warning}
        annotations:
          summary: "More files for {{ $labels.results }} are inaccessible than a day ago. The run's summary lists them"

      - alert: SkinrayMissingParts
        expr: skinray_nightly_missing_parts > 0
        labels: {severity: warning}
        annotations:
          summary: "Files of {{ $labels.results }} were lost. The run's summary names them"

      - alert: SkinrayServingErrors
        expr: >
          sum(rate(ray_skinray_images_total{path="serve", status="error"}[15m]))
          / sum(rate(ray_skinray_images_total{path="serve"}[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of uploads are unreadable"

      # With few images, sampling noise alone exceeds these thresholds.
      - alert: SkinrayDrift
        expr: >
          (skinray_nightly_drift{measure="features"} > 0.3
          or skinray_nightly_drift{measure="class_mix"} > 0.25
          or skinray_nightly_drift{measure="abstention"} > 0.1)
          and on (results) skinray_nightly_files{outcome="new"} >= 100
        labels: {severity: warning}
        annotations:
          summary: "The images for {{ $labels.results }} differ from the training data in {{ $labels.measure }}"

      - alert: SkinraySlow
        expr: histogram_quantile(0.95, sum by (le) (rate(ray_skinray_latency_seconds_bucket[5m]))) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The 95th percentile of latency is {{ $value | humanizeDuration }}"
