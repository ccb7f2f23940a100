"""What crosses a socket, and how: channels, wire forms, tensor frames, the cluster's secret and its members."""
