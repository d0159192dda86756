//! Finds instances and learns their health, feeding the registry.
