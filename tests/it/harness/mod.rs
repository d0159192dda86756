//! A router and its simulated engines, on loopback.
