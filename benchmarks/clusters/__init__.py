"""Runs under real launchers and schedulers, in network namespaces. They need root."""
