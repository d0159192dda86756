//! A strict simulated engine for each protocol.
