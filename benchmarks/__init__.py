"""Timings against eager and the peers. docs/performance.md gives the commands and the method."""
