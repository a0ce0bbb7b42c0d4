# Values for the prometheus-adapter chart, which give Shunter's autoscaler its metric.
rules:
  custom:
    - seriesQuery: shunter_queue_duration_seconds_count{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ".*", as: shunter_mean_queue_seconds}
      # An idle pod gives 0, where a plain quotient would give NaN.
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(shunter_queue_duration_seconds_sum{<<.LabelMatchers>>}[1m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(shunter_queue_duration_seconds_count{<<.LabelMatchers>>}[1m])), 0.001)
