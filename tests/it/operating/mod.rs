//! Configuration, listeners, security and shutdown.
