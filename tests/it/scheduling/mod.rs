//! Placement, the queue and replay.
