# Prometheus rules for Shunter. Each alert has a section of its name in docs/runbook.md.
# ShunterDown takes any job with "shunter" in its name to be Shunter's.
groups:
  - name: shunter
    rules:
      - alert: ShunterDown
        expr: up{job=~".*shunter.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          runbook: docs/runbook.md#shunterdown

      - alert: ShunterDeviceDown
        expr: shunter_device_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} has no worker."
          runbook: docs/runbook.md#shunterdevicedown

      - alert: ShunterWorkerRestarting
        expr: increase(shunter_worker_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The worker for {{ $labels.device }} of {{ $labels.instance }} keeps dying."
          runbook: docs/runbook.md#shunterworkerrestarting

      - alert: ShunterModuleQuarantined
        expr: shunter_quarantined_modules > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} refuses a module."
          runbook: docs/runbook.md#shuntermodulequarantined

      # A caller's own mistakes and cancellations are left out, and so is overload, which is next.
      - alert: ShunterWorkFailing
        expr: |
          sum without (code, tenant) (
            rate(shunter_work_total{code=~"INTERNAL|UNKNOWN|UNAVAILABLE|DATA_LOSS"}[5m]))
          / sum without (code, tenant) (rate(shunter_work_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the work on {{ $labels.device }} of {{ $labels.instance }} fails."
          runbook: docs/runbook.md#shunterworkfailing

      - alert: ShunterWorkRefused
        expr: |
          sum without (code) (
            rate(shunter_work_total{code=~"RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
          / sum without (code) (rate(shunter_work_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} turns away {{ $value | humanizePercentage }} of {{ $labels.tenant }}'s work."
          runbook: docs/runbook.md#shunterworkrefused

      - alert: ShunterQueueSlow
        expr: |
          sum without (tenant) (rate(shunter_queue_duration_seconds_sum[5m]))
          / sum without (tenant) (rate(shunter_queue_duration_seconds_count[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Work waits {{ $value | humanizeDuration }} for {{ $labels.device }} of {{ $labels.instance }}."
          runbook: docs/runbook.md#shunterqueueslow

      - alert: ShunterModulesThrashing
        expr: rate(shunter_reloads_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} keeps evicting modules that it needs."
          runbook: docs/runbook.md#shuntermodulesthrashing

      # Modules are evicted to make room, so only buffers can fill a device.
      - alert: ShunterMemoryFull
        expr: |
          (shunter_buffer_bytes + shunter_pool_used_bytes) / (shunter_memory_limit_bytes > 0) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Buffers hold {{ $value | humanizePercentage }} of {{ $labels.device }} of {{ $labels.instance }}."
          runbook: docs/runbook.md#shuntermemoryfull

      - alert: ShunterWaitStalled
        expr: shunter_stalled_waits > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work on {{ $labels.instance }} waits for a signal that does not come."
          runbook: docs/runbook.md#shunterwaitstalled

      - alert: ShunterGpuHot
        expr: shunter_gpu_temperature_celsius > 85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu_uuid }} of {{ $labels.instance }} is at {{ $value }} °C."
          runbook: docs/runbook.md#shuntergpuhot
