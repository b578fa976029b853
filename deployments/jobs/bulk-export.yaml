# Turns the archived recordings into NIR files with spike grids. It has no schedule: start it from the dashboard.
name: bulk-export
source: /data/archive/**/*.h5.zarr
target: /data/export
to: h5
stages: ["to-grid:dt=1ms,on=*/spikes"]
