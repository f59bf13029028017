"""Every op: its checks, its meaning and its derivative, side by side."""
