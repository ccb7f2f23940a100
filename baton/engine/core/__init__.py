"""The engine's loop, and what it owns: jobs, the scheduler, the block pool and a step. It knows no device."""
