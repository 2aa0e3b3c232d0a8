"""What every worker and router process has: probes, metrics, traces and logs."""
