"""nirflow beside the fastest alternatives, on the same data in one run. docs/performance.md has the method."""
