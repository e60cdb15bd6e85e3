# For `promtool test rules`. The cluster "calm" is there to show that no alert fires for it.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'pgmemtrace_limit_bytes{instance="a",cluster="calm"}', values: 1000x60 }
      - { series: 'pgmemtrace_headroom_bytes{instance="a",cluster="calm"}', values: 250x60 }
      - { series: 'pgmemtrace_deaths_total{instance="a",cluster="calm",cause="oom_kill"}', values: 3x60 }
      - { series: 'pgmemtrace_finding_bytes{instance="a",cluster="calm",id="slow-leak"}', values: 10x60 }
      - { series: 'pgmemtrace_limit_bytes{instance="a",cluster="main"}', values: 1000x60 }
      - { series: 'pgmemtrace_headroom_bytes{instance="a",cluster="main"}', values: 600-10x60 }
      - { series: 'pgmemtrace_deaths_total{instance="a",cluster="main",cause="oom_kill"}', values: 0x55 1x5 }
      - { series: 'pgmemtrace_finding_bytes{instance="a",cluster="main",id="slow-leak"}', values: 0+10x60 }
      - { series: 'pgmemtrace_lost_events_total{instance="a",cluster="main"}', values: 0x55 9x5 }
      - { series: 'pgmemtrace_kills_in_sight_total{instance="a",cluster="calm"}', values: 2x60 }
      - { series: 'pgmemtrace_kills_in_sight_total{instance="a",cluster="main"}', values: 0x58 1x1 }
      - { series: 'pgmemtrace_interventions_total{instance="a",cluster="main",action="cancel"}', values: 0x58 1x1 }
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (cluster) (ALERTS{alertstate="firing"})
        eval_time: 59m
        exp_samples: [{ labels: '{cluster="main"}', value: 7 }]
