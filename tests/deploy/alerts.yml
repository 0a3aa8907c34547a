# For `promtool test rules`. No alert may fire for the location `good`, and every alert must fire for `bad`.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 5m
tests:
  - interval: 1m
    input_series:
      - {series: 'skinray_nightly_last_success_timestamp_seconds{results="good"}', values: 86400x1700}
      - {series: 'skinray_nightly_last_success_timestamp_seconds{results="bad"}', values: 0x1700}
      - {series: 'skinray_nightly_failed{results="good"}', values: 0x1700}
      - {series: 'skinray_nightly_failed{results="bad"}', values: 1x1700}
      - {series: 'skinray_nightly_files{results="good", outcome="new"}', values: 20x1700}
      - {series: 'skinray_nightly_files{results="good", outcome="errors"}', values: 0x1700}
      - {series: 'skinray_nightly_files{results="bad", outcome="new"}', values: 500x1700}
      - {series: 'skinray_nightly_files{results="bad", outcome="errors"}', values: 50x1700}
      - {series: 'skinray_nightly_files{results="good", outcome="inaccessible"}', values: 1x1700}
      - {series: 'skinray_nightly_files{results="bad", outcome="inaccessible"}', values: 1x1000 2x700}
      - {series: 'skinray_nightly_missing_parts{results="good"}', values: 0x1700}
      - {series: 'skinray_nightly_missing_parts{results="bad"}', values: 1x1700}
      - {series: 'skinray_nightly_drift{results="good", measure="features"}', values: 0.9x1700}
      - {series: 'skinray_nightly_drift{results="bad", measure="features"}', values: 0.9x1700}
      - {series: 'ray_skinray_images_total{path="serve", status="ok"}', values: 0+9x1700}
      - {series: 'ray_skinray_images_total{path="serve", status="error"}', values: 0x600 0+1x1100}
      - {series: 'ray_skinray_latency_seconds_bucket{le="1.0"}', values: 0+10x600 6000x1100}
      - {series: 'ray_skinray_latency_seconds_bucket{le="5.0"}', values: 0+10x1700}
      - {series: 'ray_skinray_latency_seconds_bucket{le="+Inf"}', values: 0+10x1700}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing", results!="bad"})
        eval_time: 9h
        exp_samples: []
      - expr: count by (alertname, results) (ALERTS{alertstate="firing"})
        eval_time: 27h
        exp_samples:
          - {labels: '{alertname="SkinrayMissedNight", results="bad"}', value: 1}
          - {labels: '{alertname="SkinrayNightFailed", results="bad"}', value: 1}
          - {labels: '{alertname="SkinrayNightlyErrors", results="bad"}', value: 1}
          - {labels: '{alertname="SkinrayInaccessibleFiles", results="bad"}', value: 1}
          - {labels: '{alertname="SkinrayMissingParts", results="bad"}', value: 1}
          - {labels: '{alertname="SkinrayDrift", results="bad"}', value: 1}
          - {labels: '{alertname="SkinrayServingErrors"}', value: 1}
          - {labels: '{alertname="SkinraySlow"}', value: 1}
  - promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 27h
        exp_samples:
          - {labels: '{alertname="SkinrayNeverRan"}', value: 1}
