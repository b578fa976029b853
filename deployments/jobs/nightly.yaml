# Archives each day's graphs and recordings, with spikes as events.
name: nightly
source: /data/incoming
target: /data/archive # or a URL, such as s3://lab/archive
stages: ["to-events:on=*/spikes"]
memory: 2GiB
settle: 10m
schedule: {cron: "0 2 * * *", timezone: Europe/Berlin}
