# For `promtool test rules`. Each alert is quiet at first, and then fires for the faulty series alone.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="a",job="shunter"}', values: 1 0x10}
      - {series: 'up{instance="b",job="shunter"}', values: 1 0 1x10}
      - {series: 'up{instance="c",job="node"}', values: 0x10}
    alert_rule_test:
      - {alertname: ShunterDown, eval_time: 2m}
      - alertname: ShunterDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: "critical", instance: "a", job: "shunter"}
            exp_annotations:
              summary: a cannot be scraped.
              runbook: docs/runbook.md#shunterdown

  - interval: 1m
    input_series:
      - {series: 'shunter_device_ready{instance="a",job="shunter",device="cuda:0"}', values: 1 0x10}
      - {series: 'shunter_device_ready{instance="b",job="shunter",device="cuda:0"}', values: 1 1 1 1 0 1x5}
    alert_rule_test:
      - {alertname: ShunterDeviceDown, eval_time: 2m}
      - alertname: ShunterDeviceDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: "critical", instance: "a", job: "shunter", device: "cuda:0"}
            exp_annotations:
              summary: cuda:0 of a has no worker.
              runbook: docs/runbook.md#shunterdevicedown

  - interval: 1m
    input_series:
      - {series: 'shunter_worker_restarts_total{instance="a",job="shunter",device="cuda:0"}', values: 0x15 1 2 3x10}
      - {series: 'shunter_worker_restarts_total{instance="b",job="shunter",device="cuda:0"}', values: 7x15 8 9x10}
    alert_rule_test:
      - {alertname: ShunterWorkerRestarting, eval_time: 17m}
      - alertname: ShunterWorkerRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: "warning", instance: "a", job: "shunter", device: "cuda:0"}
            exp_annotations:
              summary: The worker for cuda:0 of a keeps dying.
              runbook: docs/runbook.md#shunterworkerrestarting

  - interval: 1m
    input_series:
      - {series: 'shunter_quarantined_modules{instance="a",job="shunter",device="cuda:0"}', values: 0 0 1x5}
      - {series: 'shunter_quarantined_modules{instance="b",job="shunter",device="cuda:0"}', values: 0x7}
    alert_rule_test:
      - {alertname: ShunterModuleQuarantined, eval_time: 1m}
      - alertname: ShunterModuleQuarantined
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: "warning", instance: "a", job: "shunter", device: "cuda:0"}
            exp_annotations:
              summary: cuda:0 of a refuses a module.
              runbook: docs/runbook.md#shuntermodulequarantined

  - interval: 1m
    input_series:
      - {series: 'shunter_work_total{instance="a",job="shunter",device="cuda:0",tenant="web",code="OK"}', values: 0+90x20}
      - {series: 'shunter_work_total{instance="a",job="shunter",device="cuda:0",tenant="web",code="INTERNAL"}', values: 0+10x20}
      - {series: 'shunter_work_total{instance="b",job="shunter",device="cuda:0",tenant="web",code="OK"}', values: 0+49x20}
      - {series: 'shunter_work_total{instance="b",job="shunter",device="cuda:0",tenant="web",code="INTERNAL"}', values: 0+1x20}
      - {series: 'shunter_work_total{instance="b",job="shunter",device="cuda:0",tenant="web",code="INVALID_ARGUMENT"}', values: 0+50x20}
    alert_rule_test:
      - {alertname: ShunterWorkFailing, eval_time: 4m}
      - alertname: ShunterWorkFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: "critical", instance: "a", job: "shunter", device: "cuda:0"}
            exp_annotations:
              summary: 10% of the work on cuda:0 of a fails.
              runbook: docs/runbook.md#shunterworkfailing

  - interval: 1m
    input_series:
      - {series: 'shunter_work_total{instance="a",job="shunter",device="cuda:0",tenant="web",code="OK"}', values: 0+80x20}
      - {series: 'shunter_work_total{instance="a",job="shunter",device="cuda:0",tenant="web",code="RESOURCE_EXHAUSTED"}', values: 0+20x20}
      - {series: 'shunter_work_total{instance="a",job="shunter",device="cuda:0",tenant="batch",code="OK"}', values: 0+9000x20}
    alert_rule_test:
      - {alertname: ShunterWorkRefused, eval_time: 9m}
      - alertname: ShunterWorkRefused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: "warning", instance: "a", job: "shunter", device: "cuda:0", tenant: "web"}
            exp_annotations:
              summary: cuda:0 of a turns away 20% of web's work.
              runbook: docs/runbook.md#shunterworkrefused

  - interval: 1m
    input_series:
      - {series: 'shunter_queue_duration_seconds_sum{instance="a",job="shunter",device="cuda:0",tenant="web"}', values: 0+30x20}
      - {series: 'shunter_queue_duration_seconds_count{instance="a",job="shunter",device="cuda:0",tenant="web"}', values: 0+60x20}
      - {series: 'shunter_queue_duration_seconds_sum{instance="b",job="shunter",device="cuda:0",tenant="web"}', values: 5x20}
      - {series: 'shunter_queue_duration_seconds_count{instance="b",job="shunter",device="cuda:0",tenant="web"}', values: 1x20}
    alert_rule_test:
      - {alertname: ShunterQueueSlow, eval_time: 9m}
      - alertname: ShunterQueueSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: "warning", instance: "a", job: "shunter", device: "cuda:0"}
            exp_annotations:
              summary: Work waits 500ms for cuda:0 of a.
              runbook: docs/runbook.md#shunterqueueslow

  - interval: 1m
    input_series:
      - {series: 'shunter_reloads_total{instance="a",job="shunter",device="cuda:0"}', values: 0+30x20}
      - {series: 'shunter_reloads_total{instance="b",job="shunter",device="cuda:0"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: ShunterModulesThrashing, eval_time: 9m}
      - alertname: ShunterModulesThrashing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: "warning", instance: "a", job: "shunter", device: "cuda:0"}
            exp_annotations:
              summary: cuda:0 of a keeps evicting modules that it needs.
              runbook: docs/runbook.md#shuntermodulesthrashing

  - interval: 1m
    input_series:
      - {series: 'shunter_buffer_bytes{instance="a",job="shunter",device="cuda:0"}', values: 60x20}
      - {series: 'shunter_pool_used_bytes{instance="a",job="shunter",device="cuda:0"}', values: 35x20}
      - {series: 'shunter_memory_limit_bytes{instance="a",job="shunter",device="cuda:0"}', values: 100x20}
      - {series: 'shunter_buffer_bytes{instance="b",job="shunter",device="cuda:0"}', values: 60x20}
      - {series: 'shunter_pool_used_bytes{instance="b",job="shunter",device="cuda:0"}', values: 0x20}
      - {series: 'shunter_memory_limit_bytes{instance="b",job="shunter",device="cuda:0"}', values: 100x20}
    alert_rule_test:
      - {alertname: ShunterMemoryFull, eval_time: 9m}
      - alertname: ShunterMemoryFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: "warning", instance: "a", job: "shunter", device: "cuda:0"}
            exp_annotations:
              summary: Buffers hold 95% of cuda:0 of a.
              runbook: docs/runbook.md#shuntermemoryfull

  - interval: 1m
    input_series:
      - {series: 'shunter_stalled_waits{instance="a",job="shunter"}', values: 2x10}
      - {series: 'shunter_stalled_waits{instance="b",job="shunter"}', values: 1 1 0x10}
    alert_rule_test:
      - {alertname: ShunterWaitStalled, eval_time: 4m}
      - alertname: ShunterWaitStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: "warning", instance: "a", job: "shunter"}
            exp_annotations:
              summary: Work on a waits for a signal that does not come.
              runbook: docs/runbook.md#shunterwaitstalled

  - interval: 1m
    input_series:
      - {series: 'shunter_gpu_temperature_celsius{instance="a",job="shunter",gpu_uuid="GPU-1"}', values: 91x10}
      - {series: 'shunter_gpu_temperature_celsius{instance="a",job="shunter",gpu_uuid="GPU-2"}', values: 70x10}
    alert_rule_test:
      - {alertname: ShunterGpuHot, eval_time: 4m}
      - alertname: ShunterGpuHot
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: "warning", instance: "a", job: "shunter", gpu_uuid: "GPU-1"}
            exp_annotations:
              summary: GPU-1 of a is at 91 °C.
              runbook: docs/runbook.md#shuntergpuhot
