//! Official clients through real engines.
