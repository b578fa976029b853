# Archives a folder of graphs and recordings on S3, with spikes as events:  nirflow run deployments/archive.yaml
name: archive
source: /data/incoming
target: s3://lab/archive
stages: ["to-events:on=*/spikes"]
memory: 2GiB
