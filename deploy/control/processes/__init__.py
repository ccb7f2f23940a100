"""The controller's workers and routers, and how it starts, calls and watches them. It reaches Ray through `Runtime`."""
