"""Making do with a backend that lacks some of the IR: decomposing its work, or running that on the host."""
