"""What a worker watches: its engine, other workers and routers."""
