# Joins the archived spikes into a training set, in parts. It has no schedule: start it from the dashboard.
name: bulk-export
source: /data/archive/**/{run}.h5.zarr
target: /data/export
to: h5
stages: ["to-grid:dt=1ms"]
overwrite: true
export: {observables: spikes, part_size: 4GiB}
