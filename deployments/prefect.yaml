# For a Prefect work pool, in place of `nirflow serve`. In this folder:
#   prefect work-pool create nirflow --type process
#   prefect deploy --all
#   prefect worker start --pool nirflow
name: nirflow
pull: []
deployments:
  - name: nightly
    entrypoint: nirflow.flows.pool.flow
    tags: [nirflow] # crash detection and notify.py go by this tag
    schedules:
      - {cron: "0 2 * * *", timezone: Europe/Berlin}
    work_pool:
      name: nirflow
      job_variables:
        env:
          NIRFLOW_JOB: /etc/nirflow/nightly.yaml
          DO_NOT_TRACK: "1"
