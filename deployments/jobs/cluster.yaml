# The job that compose.yaml serves: it converts on the Dask workers.
name: cluster
source: /data/incoming
target: /data/archive
scheduler: tcp://scheduler:8786
schedule: {interval: 15m}
